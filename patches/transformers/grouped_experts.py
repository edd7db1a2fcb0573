"""Runs a block's quantized experts on the grouped kernel. A block that the kernel cannot serve keeps its loop."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from compat_patches.editor import Editor, Function, has_parameters
from compat_patches.layers import experts
from compat_patches.layers.grouped import grouped_call
from compat_patches.layers.tracing import is_compiling, is_eager
from compat_patches.record import Unrelated

from ..kernel_choice import take_over
from .top_k_block import is_top_k_loop, top_k_block

_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_CHOICES = (("topk_indices", "topk_weights"), ("topk_ids", "topk_weight"))


def in_our_experts(module: ModuleType, editor: Editor) -> None:
    """On transformers 5, every quantized block of experts is ours."""
    take_over(editor)
    editor.of(experts).wrap("Experts.forward", lambda loop: _outside_graphs(_after_routing(loop, None)))


def in_family(module: ModuleType, editor: Editor) -> None:
    """Finds transformers 4's blocks and experts by what their code uses."""
    classes = {name: kind for name, kind in vars(module).items() if _is_own_module_class(kind, module)}
    blocks = [name for name, kind in classes.items() if is_top_k_loop(_names_in(kind.forward))]
    routed = [name for name, kind in classes.items() if _has_moe_method(kind)]
    if not blocks and not routed:
        raise Unrelated
    take_over(editor)
    for name in blocks:
        editor.wrap(f"{name}.forward", _with_routing, ("self", "hidden_states"))
    for name in routed:
        editor.wrap(f"{name}.moe", lambda loop: _after_routing(loop, "experts"))
    for name, kind in classes.items():
        for projections in _PROJECTIONS:
            if _names_in(kind.forward) == {*projections, "act_fn"}:
                editor.add(f"{name}.projection_names", projections)


def _outside_graphs(run: Function) -> Function:
    """Under torch.compile the loop would break the graph too, once for each expert."""
    uncompiled = torch.compiler.disable(run)
    return lambda *args, **kwargs: (uncompiled if is_compiling() else run)(*args, **kwargs)


def _with_routing(loop: Function) -> Function:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        if not self.training and is_eager(hidden_states):
            grouped = grouped_call(self.experts, hidden_states, self.top_k, self.gate.parameters())
            if grouped is not None:
                return top_k_block(self, hidden_states, grouped)
        return loop(self, hidden_states)

    return forward


def _after_routing(loop: Function, attribute: str | None) -> Function:
    """For a method of (tokens, chosen experts, their shares), on the experts or on a block that has them."""
    names = list(inspect.signature(loop).parameters)[1:]

    def run(self: Any, *args: Tensor, **kwargs: Tensor) -> Any:
        given = (*args, *(kwargs[name] for name in names[len(args) :] if name in kwargs))
        if len(given) == 3 and is_eager(given[0]) and given[0].dim() == 2 and given[1].shape == given[2].shape:
            x, chosen, shares = given
            grouped = grouped_call(getattr(self, attribute) if attribute else self, x, chosen.shape[-1], [shares])
            if grouped is not None:
                return grouped(x, chosen, shares)
        return loop(self, *args, **kwargs)

    return run


def _is_own_module_class(kind: Any, module: ModuleType) -> bool:
    return isinstance(kind, type) and kind.__module__ == module.__name__ and issubclass(kind, torch.nn.Module)


def _has_moe_method(kind: type) -> bool:
    """DeepSeek's router, and those modelled on it, hand their choice to a plain loop."""
    method = vars(kind).get("moe")
    return inspect.isfunction(method) and any(
        has_parameters(method, ("self", "hidden_states", *choice)) for choice in _CHOICES
    )


def _names_in(function: Function) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(code.co_names) if code else set()
