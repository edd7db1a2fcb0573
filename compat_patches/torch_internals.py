"""The private parts of torch that this package uses. Each comment says what would end the use."""

from __future__ import annotations

from typing import Any

import torch

_C: Any = torch._C

# No public context hides a call from the active `TorchFunctionMode`s.
without_function_modes = _C.DisableTorchFunction

# The function itself, which a mode sees even while `nn.functional` has another under that name.
scaled_dot_product_attention = _C._nn.scaled_dot_product_attention


def active_modes() -> list[object]:
    """This thread's function modes and dispatch modes, for which there is no public list."""
    functions = [_C._get_function_stack_at(place) for place in range(_C._len_torch_function_stack())]
    return [*functions, *(_C._get_dispatch_stack_at(place) for place in range(_C._len_torch_dispatch_stack()))]


def device_wide_calls() -> tuple[object, list[str]]:
    """Where the calls are that `synchronize` and `empty_cache` end in, under whatever name a script has those."""
    names = ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice", "_accelerator_emptyCache")
    return _C, [name for name in names if hasattr(_C, name)]


# `torch.cuda.use_mem_pool` would do from torch 2.8. Before, it takes every thread's allocations.


def begin_pool(device: int, pool: tuple[int, int]) -> None:
    _C._cuda_beginAllocateCurrentStreamToPool(device, pool)


def end_pool(device: int, pool: tuple[int, int]) -> None:
    (getattr(_C, "_cuda_endAllocateToPool", None) or _C._cuda_endAllocateCurrentStreamToPool)(device, pool)


def release_pool(device: int, pool: tuple[int, int]) -> None:
    _C._cuda_releasePool(device, pool)
