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
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def modules_outside_experts(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, without entering a list of packed experts. Those are thousands, and have their own binding."""
    yield path, module
    if not has_packed_experts(module):
        for name, child in module.named_children():
            yield from modules_outside_experts(child, f"{path}.{name}" if path else name)


def bare_copy(module: _M) -> _M:
    """Shares the module's tensors and children, and has no hooks."""
    copy = object.__new__(type(module))
    attributes = {
        name: value for name, value in vars(module).items() if name not in ("forward", "_old_forward", "_hf_hook")
    }
    vars(copy).update(attributes, **{name: {} for name in _HOOKS}, _modules=dict(module._modules))
    return copy


def shadow_of(model: _M, replace: Callable[[nn.Module, nn.Module], nn.Module], moves_inputs: bool) -> _M:
    """`replace(module, its copy)` gives what takes the module's place, once its children have theirs.

    With `moves_inputs`, each keeps accelerate's hook, which brings its input to its GPU.
    """
    made: dict[int, nn.Module] = {}

    def visit(module: nn.Module) -> nn.Module:
        if id(module) not in made and not has_packed_experts(module):
            copy = bare_copy(module)
            copy._modules.update({name: visit(child) for name, child in module._modules.items() if child is not None})
            # A child may have a second name, as a plain attribute.
            vars(copy).update({name: made[id(value)] for name, value in vars(module).items() if id(value) in made})
            made[id(module)] = replacement = replace(module, copy)
            if moves_inputs and "_hf_hook" in vars(module):
                vars(replacement)["forward"] = _hooked(vars(module)["_hf_hook"], module, replacement.forward)
        return made.get(id(module), module)

    return visit(model)  # type: ignore[return-value]


def _hooked(hook: Any, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = hook.pre_forward(module, *args, **kwargs)
        return forward(*args, **kwargs)

    return run
