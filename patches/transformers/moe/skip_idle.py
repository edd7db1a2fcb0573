"""MoE blocks call only the experts that got tokens, in eager inference.

Upstream's loop runs while tracing, where a data-dependent skip would break torch.fx and torch.compile,
in distributed runs, where every rank must touch every expert's parameters, and wherever the experts may get gradients:
an optimizer treats the zeros that upstream gives an idle expert otherwise than no gradient at all.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from compat_patches.editor import Editor, Function
from compat_patches.layers.tracing import is_eager
from compat_patches.record import NotNeeded, Unrecognised

from .top_k_block import is_top_k_loop, top_k_block


def skip_in_top_k_block(module: ModuleType, editor: Editor) -> None:
    name, names = _find_block(module, "SparseMoeBlock")
    if not is_top_k_loop(names):
        raise Unrecognised(f"{name}.forward is not the known top-k loop")
    editor.wrap(f"{name}.forward", _in_inference(_with_busy_experts))


def skip_in_named_experts(module: ModuleType, editor: Editor) -> None:
    """These blocks differ from each other, so upstream's code runs, and idle experts return before their call."""
    name, names = _find_block(module, "SparseMLP")
    if not {"experts", "values"} <= names:
        raise Unrecognised(f"{name}.forward does not loop over its experts")
    editor.wrap(f"{name}.forward", _in_inference(_with_lazy_experts))


def _find_block(module: ModuleType, suffix: str) -> tuple[str, set[str]]:
    name = next((name for name in vars(module) if name.endswith(suffix)), None)
    if name is None:
        raise Unrecognised(f"{module.__name__} has no {suffix}")
    code = inspect.unwrap(getattr(module, name).forward).__code__
    names = set(code.co_names)
    # Later releases list the experts that were hit. Mixtral, before 4.40, compares each one's token count with 0.
    if "nonzero" in names or ("topk" in names and any(op.argval == "==" for op in dis.get_instructions(code))):
        raise NotNeeded(f"{name} already skips them")
    return name, names


def _in_inference(skipping: Callable[..., Any]) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            if self.training or not is_eager(hidden_states) or _is_distributed() or _may_learn(self.experts):
                return original(self, hidden_states, *args, **kwargs)
            return skipping(original, self, hidden_states, *args, **kwargs)

        return forward

    return wrap


def _may_learn(experts: torch.nn.Module) -> bool:
    """Packed experts have no parameters, unless they have adapters."""
    return torch.is_grad_enabled() and next(experts.parameters(), None) is not None


def _is_distributed() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def _with_busy_experts(original: Function, block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    return top_k_block(block, hidden_states, functools.partial(_call_busy_experts, block.experts))


def _call_busy_experts(experts: Any, tokens: Tensor, topk_ids: Tensor, weights: Tensor) -> Tensor:
    """Upstream's arithmetic in upstream's order, with one host synchronisation instead of one for each expert."""
    # Each expert must see its tokens by rank of choice and then by position, as upstream orders them.
    numbers, order = topk_ids.T.flatten().sort(stable=True)
    counts = torch.zeros(len(experts), dtype=torch.long, device=numbers.device)
    sizes = counts.index_add_(0, numbers, torch.ones_like(numbers)).tolist()
    positions = (order % len(tokens)).split(sizes)
    shares = weights.to(tokens.dtype).T.flatten()[order, None].split(sizes)

    total = torch.zeros_like(tokens)
    for expert, size, position, share in zip(experts, sizes, positions, shares):
        if size or _is_being_calibrated(expert):
            total.index_add_(0, position, (expert(tokens[position]) * share).to(tokens.dtype))
    return total


def _with_lazy_experts(original: Function, block: Any, *args: Any, **kwargs: Any) -> Any:
    stand_in = object.__new__(type(block))
    vars(stand_in).update(vars(block), experts={name: _lazy(expert) for name, expert in block.experts.items()})
    return original(stand_in, *args, **kwargs)


def _lazy(expert: Function) -> Function:
    return lambda tokens: expert(tokens) if tokens.numel() or _is_being_calibrated(expert) else tokens


def _is_being_calibrated(expert: Any) -> bool:
    """Quantizers hook the dense layers, and AutoGPTQ divides by the number of calls that its hook has seen."""
    return any(type(layer) is torch.nn.Linear and layer._forward_hooks for layer in expert._modules.values())
