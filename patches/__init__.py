"""One package for each upstream library. Its `__init__` declares the patches and imports no torch.

Where patches wrap the same function, the one declared last is outermost. Kernels come last: they
do the guards' work themselves, and decoding has no time to spare for passing through them.
"""

LIBRARIES = ("triton", "autoawq", "auto_gptq", "mixtral_offloading", "transformers", "bitsandbytes", "peft")
