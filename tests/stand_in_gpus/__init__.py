"""Two CUDA devices on a machine that has none, for tests decorated with `on_stand_in_gpus`.

Real: the libraries, `torch.cuda.device`, and Triton's autotuner, compiler and C launcher, which is
what raises "Pointer argument cannot be accessed".
Stood in: the CUDA driver, the current device, tensor placement, and execution (by Triton's interpreter).
Not modelled: backward passes, streams, peer access and threads. `torch.cuda.is_available()` stays False.

Like Triton itself, this needs Linux, gcc and Python.h.
"""

from .driver import launches
from .worker import on_stand_in_gpus

__all__ = ["launches", "on_stand_in_gpus"]
