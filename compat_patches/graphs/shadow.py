"""A model's shadow: new module objects over the same tensors.

Whatever a capture needs changed is changed in the shadow. So the user's model keeps its modules, names and config, and
another thread can go on using it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import nn

from ..layers.moe import has_packed_experts

_M = TypeVar("_M", bound=nn.Module)
TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}  # the attributes that every module has
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def modules_outside_experts(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, without entering a list of packed experts. Those are thousands, and have their own binding."""
    pending = [(path, module)]
    while pending:  # every call of `generate` comes here, and nested generators take twice as long
        path, module = pending.pop()
        yield path, module
        if module._modules and not has_packed_experts(module):
            pending += [(f"{path}.{name}" if path else name, child) for name, child in module.named_children()][::-1]


def bare_copy(module: _M) -> _M:
    """Shares the module's tensors and children. It has no hooks, and lists and dictionaries of its own."""
    copy = object.__new__(type(module))
    attributes = {
        name: value.copy() if type(value) in (list, dict) and name not in TORCHS_OWN else value
        for name, value in vars(module).items()
        if name not in ("forward", "_old_forward", "_hf_hook")
    }
    vars(copy).update(attributes, **{name: {} for name in _HOOKS}, _modules=dict(module._modules))
    return copy


class Shadow:
    def __init__(self) -> None:
        self._copies: dict[int, nn.Module] = {}

    def of(self, module: nn.Module, adapt: Callable[[nn.Module, nn.Module], None], moves_inputs: bool) -> nn.Module:
        """`adapt(module, its copy)` may change each copy, once its children have been through it.

        With `moves_inputs`, each keeps accelerate's hook, which brings its input to its GPU.
        """
        made = self._copies
        if id(module) not in made and not has_packed_experts(module):
            made[id(module)] = copy = bare_copy(module)
            children = {name: child for name, child in module._modules.items() if child is not None}
            copy._modules.update({name: self.of(child, adapt, moves_inputs) for name, child in children.items()})
            # A child may have a second name, as a plain attribute.
            vars(copy).update({name: made[id(value)] for name, value in vars(module).items() if id(value) in made})
            adapt(module, copy)
            if moves_inputs and "_hf_hook" in vars(module):
                vars(copy)["forward"] = _hooked(vars(module)["_hf_hook"], module, copy.forward)
        return made.get(id(module), module)

    def dismantle(self) -> None:
        """A copy with a `forward` of its own is in a cycle, which would keep the weights until the next collection."""
        for copy in self._copies.values():
            vars(copy).clear()
        self._copies.clear()


def _hooked(hook: Any, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = hook.pre_forward(module, *args, **kwargs)
        return forward(*args, **kwargs)

    return run
