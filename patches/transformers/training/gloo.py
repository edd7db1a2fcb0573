"""gloo has no type for floats of one byte, such as FP8's codes and NVFP4's scales. It can move them as bytes."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from compat_patches.layers.linear import PackedModule
from compat_patches.torch_internals import TorchDispatchMode, tree_map_only, wait_for_collective

_IN_PLACE = ("c10d::broadcast_", "c10d::scatter_")
_GATHERING = "_c10d_functional::all_gather_into_tensor"


def sending_bytes(model: nn.Module) -> AbstractContextManager[object]:
    """For a block of code that broadcasts or gathers this model's tensors."""
    layers = (layer for layer in model.modules() if isinstance(layer, PackedModule))
    tensors = (tensor for layer in layers for tensor in (*layer.parameters(), *layer.buffers()))
    is_needed = any(map(_is_narrow, tensors)) and dist.is_initialized() and "gloo" in str(dist.get_backend_config())
    return _AsBytes() if is_needed else nullcontext()  # type: ignore[no-untyped-call]


class _AsBytes(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.name() == _GATHERING and _is_narrow(args[0]):
            return wait_for_collective(function(_bytes_of(args[0]), *args[1:])).view(args[0].dtype)
        if function.name() in _IN_PLACE:
            args = tree_map_only(Tensor, _bytes_of, args)
        return function(*args, **kwargs or {})


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if _is_narrow(tensor) else tensor
