"""Watches the torch calls of a step that is to become a CUDA graph: first in a warm-up, then during the capture."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from ..torch_internals import without_function_modes
from .capture import Recorder
from .reason import Reason

_HOST_READS = {
    *("item", "tolist", "numpy", "cpu", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__"),
    *("nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"),  # a shape depends on values
}
_LAUNCH_NOTHING = {"__get__", "size", "dim", "numel", "stride", "data_ptr", "get_device", "is_contiguous", "__len__"}


class Uncapturable(Exception):
    """Says why a step cannot be replayed as a graph."""

    def __init__(self, text: str, remedy: str = "") -> None:
        super().__init__(text)
        self.reason = Reason(text, remedy)


class CaptureGuard(TorchFunctionMode):
    """Refuses what a graph cannot hold before a capture fails on it, and steers the recorder from GPU to GPU.

    A mode acts on its own thread only.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self.recorder: Recorder | None = None  # None in the warm-up
        self.tensors_used: set[int] = set()  # their ids
        self.replacements: dict[Any, Callable[..., Any]] = {}  # torch functions -> what should run in their place
        self._devices = devices
        self._copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def eagerly(self, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Runs `compute` outside the graphs, now and at each replay."""
        with without_function_modes():
            return self.recorder.eagerly(compute) if self.recorder else compute()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _LAUNCH_NOTHING:
            return func(*args, **kwargs)
        given = [
            each for value in (*args, *kwargs.values()) for each in (value if type(value) in (list, tuple) else [value])
        ]
        tensors = [value for value in given if isinstance(value, Tensor)]
        self.tensors_used.update(map(id, tensors))
        device = next((tensor.device for tensor in tensors if tensor.device in self._devices), None)
        if device and _waits_for_gpu(name, args, tensors):
            raise Uncapturable(f"the step reads a value on the host, by `{name}`")

        if _is_random(name, args, kwargs):
            raise Uncapturable(f"the step draws random numbers, by `{name}`", "Call `model.eval()` first.")

        target = _target_of_copy(name, args, kwargs)
        if target is not None and target != device:
            if device is None and target.type == "cuda":
                raise Uncapturable(f"the step copies from the host, by `{name}`")
            if device and target not in self._devices:
                raise Uncapturable(f"the step copies a tensor to {target}")
            if device and self.recorder:
                return self._copy(self.recorder, tensors[0], target, lambda: func(*args, **kwargs), given[1:])
        device = device or _indexed(kwargs.get("device"))
        is_idle_move = name == "to" and not any(isinstance(value, (torch.dtype, Tensor)) for value in given[1:])
        if self.recorder and device and device in self._devices and not is_idle_move:
            self.recorder.move_to(device)
        return self.replacements.get(func, func)(*args, **kwargs)

    def _copy(
        self, recorder: Recorder, tensor: Tensor, target: torch.device, copy: Callable[[], Tensor], how: list[Any]
    ) -> Tensor:
        """accelerate sends the same positions to a GPU again for each layer there. Once is enough."""
        key = (
            id(tensor),
            0 if tensor.is_inference() else tensor._version,
            target,
            *(getattr(each, "dtype", each) for each in how),
        )
        if key not in self._copies:
            self._copies[key] = tensor, recorder.copy(tensor, copy)
        recorder.move_to(target)
        return self._copies[key][1]


class QuestionsUnwatched(TorchFunctionMode):
    """Enter it last. Most calls only ask for a shape or an address, and each mode under it would slow those down."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _LAUNCH_NOTHING and type(args[0] if args else None) in (Tensor, Parameter):
            with without_function_modes():
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _waits_for_gpu(name: str, args: Any, tensors: list[Tensor]) -> bool:
    if name == "__getitem__":
        return any(index.dtype is torch.bool for index in tensors[1:])
    return name in _HOST_READS or (name == "where" and len(args) == 1)


def _is_random(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if "dropout" in name:  # of (input, p, training)
        settings = {**dict(zip(("p", "training"), args[1:])), **kwargs}
        return bool(settings.get("p", 1) and settings.get("training", True))
    return name == "gumbel_softmax" or (name != "scaled_dot_product_attention" and _is_seeded(name))


@functools.cache
def _is_seeded(name: str) -> bool:
    """As torch has tagged the operator of that name."""
    operator = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if isinstance(operator, type(torch.ops.aten.add)) else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, each).tags for each in overloads)


def _target_of_copy(name: str, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
    if name == "to":
        places = [getattr(value, "device", value) for value in (*args[1:2], kwargs.get("device"))]
        return _indexed(next((place for place in places if isinstance(place, (torch.device, str, int))), None))
    return _indexed(kwargs.get("device")) if name in ("tensor", "as_tensor") else None


def _indexed(place: Any) -> torch.device | None:
    if place is None:
        return None
    device = torch.device("cuda", place) if isinstance(place, int) else torch.device(place)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device
