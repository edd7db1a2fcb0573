"""Runs a block's quantized experts on the grouped kernel. A block that the kernel cannot run keeps its loop."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from compat_patches.editor import Editor, Function, has_parameters
from compat_patches.engine.messages import latest_note
from compat_patches.kernels import describe_back_end
from compat_patches.layers import experts
from compat_patches.layers.moe import grouped_forward, grouped_runner
from compat_patches.record import Unrelated

from ..._shared.kernel_choice import offer_kernels
from .top_k_block import is_top_k_loop, top_k_block

_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_CHOICES = (("topk_indices", "topk_weights"), ("topk_ids", "topk_weight"))


def enable_for_our_experts(module: ModuleType, editor: Editor) -> None:
    """On transformers 5, every quantized block of experts is an `Experts` of ours. On 4, those that it stacks are."""
    _offer_kernels(editor)
    editor.of(experts).add("Experts.use_grouped_kernel", True)


def patch_model_family(module: ModuleType, editor: Editor) -> None:
    """Finds transformers 4's blocks and experts by what their code uses."""
    classes = {name: kind for name, kind in vars(module).items() if _is_own_module_class(kind, module)}
    blocks = [name for name, kind in classes.items() if is_top_k_loop(_names_in(kind.forward))]
    routed = [name for name, kind in classes.items() if _has_moe_method(kind)]
    if not blocks and not routed:
        raise Unrelated
    _offer_kernels(editor)
    for name in blocks:
        editor.wrap(f"{name}.forward", _with_routing, ("self", "hidden_states"))
    for name in routed:
        editor.wrap(f"{name}.moe", _after_routing)
    for name, kind in classes.items():
        for projections in _PROJECTIONS:
            if _names_in(kind.forward) == {*projections, "act_fn"}:
                editor.add(f"{name}.projection_names", projections)


def _offer_kernels(editor: Editor) -> None:
    offer_kernels(editor)
    editor.remark = lambda: "; ".join(filter(None, [describe_back_end(editor.kernels), latest_note("experts")]))


def _with_routing(loop: Function) -> Function:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        differs = self.training and (torch.is_grad_enabled() or getattr(self, "jitter_noise", 0))  # from inference
        run = None if differs else grouped_runner(self.experts, hidden_states, self.top_k, self.gate.parameters())
        return top_k_block(self, hidden_states, run) if run else loop(self, hidden_states)

    return forward


def _after_routing(loop: Function) -> Function:
    """For a block's method of (tokens, topk_ids, topk_weights)."""
    names = list(inspect.signature(loop).parameters)[1:]

    def run(self: Any, *args: Tensor, **kwargs: Tensor) -> Any:
        given = (*args, *(kwargs[name] for name in names[len(args) :] if name in kwargs))
        out = grouped_forward(self.experts, *given) if len(given) == 3 else None
        return loop(self, *args, **kwargs) if out is None else out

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
