"""Keeps "cuda:N" tensors in host memory, labelled with their device, and refuses to mix devices as torch does."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

CPU = torch.device("cpu")

current = SimpleNamespace(index=0)
owners: dict[int, torch.device] = {}  # an address that data_ptr() gave out -> its device
_labels: dict[StorageWeakRef, torch.device] = {}  # on the storage, so that views follow

_QUERIES: dict[str, Callable[[torch.device], object]] = {
    "device": lambda device: device,
    "is_cuda": lambda device: device.type == "cuda",
    "is_cpu": lambda device: device.type == "cpu",
    "get_device": lambda device: device.index if device.type == "cuda" else -1,
}
_MAY_MIX = {"copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type"}


def two_devices(capability: tuple[int, int] = (8, 6)) -> AbstractContextManager[Any]:
    """Replaces the functions beneath `torch.cuda.device`, and those that describe a card."""
    major, minor = capability
    properties = SimpleNamespace(name="stand-in", major=major, minor=minor, multi_processor_count=16)
    vars(properties).update(memory_clock_rate=10**7, memory_bus_width=384)  # transformers picks MoE kernels by these
    return mock.patch.multiple(
        torch.cuda,
        _exchange_device=_exchange,
        _maybe_exchange_device=_exchange,
        set_device=lambda device: _exchange(_resolve(device).index),
        current_device=lambda: current.index,
        device_count=lambda: 2,
        get_device_capability=lambda device=None: capability,
        get_device_properties=lambda device=None: properties,
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: None,
    )


def labelled_indexing() -> AbstractContextManager[Any]:
    """An old torch does not show indexing to a `Placement`, so a copy made that way would lose its label."""
    if torch.__version__ >= "2.5":
        return nullcontext()
    index = Tensor.__getitem__
    return mock.patch.object(Tensor, "__getitem__", lambda tensor, key: _place(index(tensor, key), tensor.device))


class Placement(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _QUERIES and args and torch.is_tensor(args[0]):
            return _QUERIES[name](_where(args[0]))
        if name == "data_ptr":
            owners[func(*args)] = _where(args[0])
            return func(*args)
        if name in ("to", "cuda", "cpu"):
            return _move(name, args[0], args[1:], kwargs)
        if name == "__deepcopy__":
            return _place(func(*args), _where(args[0]))
        if name in ("__set__", "_parse_to", "device", "grad"):
            return func(*args, **kwargs)

        tensors = [t for t in tree_flatten((args, kwargs))[0] if torch.is_tensor(t)]
        devices = list(dict.fromkeys(_where(t) for t in tensors if t.dim() or _where(t) != CPU))
        if len(devices) > 1 and name not in _MAY_MIX:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{devices[0]} and {devices[1]}! (in {name})"
            )
        target = devices[0] if devices else CPU
        if kwargs.get("device") is not None:
            target = _resolve(kwargs["device"])
            kwargs["device"] = CPU if target.type == "cuda" else target
        out = func(*args, **kwargs)
        if target.type == "cuda":
            for t in tree_flatten(tuple(out) if isinstance(out, tuple) else out)[0]:
                if torch.is_tensor(t):
                    _place(t, target)
        return out


def _exchange(index: int) -> int:
    if index < 0:
        return -1
    previous: int = current.index
    current.index = index
    return previous


def _resolve(name: torch.device | str | int) -> torch.device:
    device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    return torch.device("cuda", current.index) if device == torch.device("cuda") else device


def _where(tensor: Tensor) -> torch.device:
    return _labels.get(_storage(tensor), tensor.device)


def _place(tensor: Tensor, device: torch.device) -> Tensor:
    _labels[_storage(tensor)] = device
    return tensor


def _storage(tensor: Tensor) -> StorageWeakRef:
    while torch._C._functorch.is_batchedtensor(tensor):  # transformers builds its masks under vmap
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return StorageWeakRef(tensor.untyped_storage())


def _move(name: str, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
    copy = kwargs.pop("copy", False)
    device: Any
    if name == "cpu":
        device, dtype = CPU, None
    elif name == "cuda":
        device, dtype = args[0] if args else kwargs.get("device", "cuda"), None
    elif args and torch.is_tensor(args[0]):
        device, dtype = _where(args[0]), args[0].dtype
    elif args and isinstance(args[0], int):
        device, dtype = args[0], kwargs.get("dtype")
    else:
        device, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2]
    device = _where(tensor) if device is None else _resolve(device)
    real = CPU if device.type == "cuda" else device
    return _place(tensor.to(real, dtype or tensor.dtype, copy=copy or device != _where(tensor)), device)
