"""The private functions of torch that this package uses. Each comment says why, or which release would end the use.

Most are plain aliases: they run at every call of a layer, and torch.compile knows them by their identity.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_map", "tree_map_only"]  # torch has no public module for these

_torch: Any = torch
_C: Any = torch._C

# What is watching or recording a call. Nothing public tells, but for `is_compiling` from torch 2.3.

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or _torch._utils.is_compiling
is_jit_tracing: Callable[[], object] = _C._get_tracing_state  # without the Python of `torch.jit.is_tracing`
is_in_functorch: Callable[[], bool] = _C._are_functorch_transforms_active
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack


def active_modes() -> list[object]:
    """This thread's function modes and dispatch modes."""
    functions = [_C._get_function_stack_at(place) for place in range(_C._len_torch_function_stack())]
    return [*functions, *(_C._get_dispatch_stack_at(place) for place in range(count_dispatch_modes()))]


# No public context hides a call from the active `TorchFunctionMode`s, or from a subclass.
without_function_modes = _C.DisableTorchFunction
without_subclasses = _C.DisableTorchFunctionSubclass
without_compiling = _disable_dynamo  # `torch.compiler.disable` would import the compiler, which takes seconds

# Tensor subclasses. torch's own documentation uses these.

make_wrapper_subclass: Callable[..., Any] = _torch.Tensor._make_wrapper_subclass
no_torch_function: Any = _C._disabled_torch_function_impl
is_alias_of: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
rebuild_on_device: Any = getattr(_torch._utils, "_rebuild_device_tensor_from_cpu_tensor", None)  # from torch 2.6

# Who has written to a tensor, or refers to it. Nothing public tells.

is_copy_on_write: Any = getattr(_C, "_is_cow_tensor", None)  # from torch 2.3
address_of_impl: Callable[[Any], int] = operator.attrgetter("_cdata")  # of a tensor's or a storage's C++ object


def lazy_clone(tensor: Tensor) -> Tensor:
    """Marks the memory copy-on-write."""
    return _torch._lazy_clone(tensor)  # type: ignore[no-any-return]


def version_of(tensor: Tensor) -> int:
    """How many writes in place torch has counted. It counts none in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def use_counts(tensor: Tensor, storage: Any) -> tuple[int, int]:
    """References from C++. torch tells a tensor's from release 2.3."""
    return tensor._use_count() if hasattr(tensor, "_use_count") else 1, _C._storage_Use_Count(storage._cdata)


# Operators without a public name.

copy_each: Callable[[list[Tensor], list[Tensor]], object] = _torch._foreach_copy_
attention_back_end: Callable[..., int] = _torch._fused_sdp_choice
# The function itself, which a mode sees even while `nn.functional` has another under that name.
scaled_dot_product_attention = _C._nn.scaled_dot_product_attention


def wait_for_collective(result: Tensor) -> Tensor:
    """For one of the operators that a `DTensor` communicates by."""
    return _torch.ops._c10d_functional.wait_tensor(result)  # type: ignore[no-any-return]


def empty_on_current_gpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
    """Makes tensors as torch.compile's code does, in half the time of `new_empty`."""
    return functools.partial(_C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)


def int4_product(rows: Tensor, qweight: Tensor, group_size: int, table: Tensor) -> Tensor:
    """On the CPU."""
    k = rows.shape[1]
    if hasattr(torch, "_weight_int4pack_mm_for_cpu"):  # from torch 2.6
        return torch._weight_int4pack_mm_for_cpu(rows, qweight.view(-1, k // 2), group_size, table)
    # The same bytes, under the shape that the GPU's form has.
    return torch._weight_int4pack_mm(rows, qweight.view(torch.int32).view(-1, k // 32, 32, 1), group_size, table)


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether it has instructions for that. torch tells from release 2.5."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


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
