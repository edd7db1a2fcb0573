"""Finds a model that carries state from step to step in its modules, outside its cache, as RecurrentGemma does.

A graph does not repeat an assignment, and each step that is only a warm-up or a guess would advance that state.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .guard import Uncapturable
from .shadow import TORCHS_OWN

_LISTS = (list, dict)


class _Held(NamedTuple):
    path: str  # in the model
    table: dict[str, Any]  # a module's attributes or buffers
    name: str
    value: Any  # a tensor, a number, or the copy of a list or dictionary

    def is_replaced(self, tensors_read: Collection[int]) -> bool:
        """A tensor that a step replaces without reading it is only a record of that step."""
        now = self.table.get(self.name)
        if isinstance(self.value, Tensor):
            return now is not self.value and id(self.value) in tensors_read
        if isinstance(self.value, (list, dict)):
            return len(now or ()) != len(self.value)
        return repr(now) != repr(self.value)


class _ReadOnly(TorchFunctionMode):
    """Stops a write into these tensors, or into a view of one, before it happens."""

    def __init__(self, held: Iterable[_Held]) -> None:
        super().__init__()
        tensors = ((each.path, each.value) for each in held)
        self._paths = {_address(value): path for path, value in tensors if isinstance(value, Tensor) and value.numel()}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if is_in_place and args else kwargs.get("out")
        if isinstance(target, Tensor) and (path := self._paths.get(_address(target))):
            raise _refusal(path)
        return func(*args, **kwargs)


@contextmanager
def refusing_kept_state(modules: Iterable[tuple[str, nn.Module]], tensors_read: Collection[int]) -> Iterator[None]:
    """Raises Uncapturable if the step inside changes a shadow's tensor or number, or the length of a list.

    By the step's end, `tensors_read` must hold the ids of the tensors that it has read.
    """
    held = [
        _Held(f"{path}.{name}" if path else name, table, name, copy.copy(value) if type(value) in _LISTS else value)
        for path, module in modules
        for table in (vars(module), module._buffers)
        for name, value in table.items()
        if type(value) in (Tensor, int, float, *_LISTS) and name not in TORCHS_OWN
    ]
    try:
        with _ReadOnly(held):
            yield
    finally:
        replaced = [each for each in held if each.is_replaced(tensors_read)]
        for each in replaced:
            each.table[each.name] = each.value
    if replaced:
        raise _refusal(replaced[0].path)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _refusal(path: str) -> Uncapturable:
    return Uncapturable(f"it keeps state outside its cache, in {path}")
