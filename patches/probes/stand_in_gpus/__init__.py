"""Two CUDA devices on a machine that has none.

Real: the libraries, `torch.cuda.device`, and Triton's autotuner, compiler and C launcher, which is
what raises "Pointer argument cannot be accessed".
Stood in: the CUDA driver, the current device and tensor placement. A Triton kernel is launched but computes nothing.
Not modelled: backward passes, streams, peer access and threads. `torch.cuda.is_available()` stays False.
"""
