"""Joins a list of quantized experts to the grouped kernel, for as long as the kernel computes what they would.

The experts stay ordinary modules, and the kernel reads their tensors through a table of addresses. So every call
checks that they are as they were: quickly for a single token, and thoroughly for more, as any prompt has.

An expert takes part by having `projection_names` (gate, up, down) and `act_fn`, and a layer by `packed_weight()`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..kernels import dispatch
from ..kernels.layouts import Packed
from ..kernels.weight_table import WeightTable, weight_table
from .watch import Watch

if TYPE_CHECKING:
    from ..kernels.grouped import GroupedPlan

_SILU = ("SiLU", "SiLUActivation")  # torch's and transformers'

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]

_bindings: weakref.WeakKeyDictionary[nn.Module, _Binding] = weakref.WeakKeyDictionary()


def grouped_call(experts: nn.Module, x: Tensor, top_k: int, routing: Iterable[Tensor]) -> RunExperts | None:
    """A function of (x, chosen experts, their shares), or None where the experts must be called one by one.

    `routing` is the tensors that the shares come from, since the kernel gives them no gradient.
    """
    if not x.numel() or (torch.is_grad_enabled() and any(t.requires_grad for t in chain([x], routing))):
        return None
    if x.dtype not in (torch.float16, torch.bfloat16):
        return None
    binding = _bindings.get(experts)
    if binding is None or not binding.watch.is_unchanged(thorough=x.numel() > x.shape[-1]):
        if not _looks_packed(experts) or _is_capturing(x):  # a table is made on the host
            return None
        binding = _bindings[experts] = _Binding(experts)
    return binding.call_for(x, top_k)


class _Binding:
    def __init__(self, experts: nn.Module) -> None:
        owner, forget = weakref.ref(experts), _bindings.pop
        self.watch = Watch(experts, lambda _: owner() is not None and forget(owner(), None))  # type: ignore[arg-type]
        _, *modules = experts.modules()
        self._tables = _tables(experts) if all(map(_only_computes, modules)) else None
        self._plans: dict[tuple[Any, ...], GroupedPlan | None] = {}
        act_fn = getattr(next(experts.children()), "act_fn", None)
        self._act_fn: Any = None if type(act_fn).__name__ in _SILU else act_fn

    def call_for(self, x: Tensor, top_k: int) -> RunExperts | None:
        if self._tables is None:
            return None
        key = (x.dtype, x.device, x.shape[-1])
        if key not in self._plans:
            self._plans[key] = _plan_for(self._tables, *key)
        if (plan := self._plans[key]) is None:
            return None
        if plan.loop_is_faster(x.numel() // key[2], top_k) and not _is_capturing(x):
            return None
        return functools.partial(plan.run, *self._tables, self._act_fn)


def _plan_for(
    tables: tuple[WeightTable, WeightTable], dtype: torch.dtype, device: torch.device, width: int
) -> GroupedPlan | None:
    inward, outward = tables
    scales, layout = inward.views[1], inward.kind.layout
    card = dispatch.serving_card(layout, scales, dtype)
    if card is None or device != scales.device or width != layout.in_features:
        return None
    from ..kernels.grouped import grouped_plan_for

    return grouped_plan_for(inward.kind, outward.kind, dtype, device, card)


def _looks_packed(experts: nn.Module) -> bool:
    """Spares a dense model the full check."""
    first: Any = next(iter(experts._modules.values()), None)
    names = getattr(first, "projection_names", None)
    return names is not None and hasattr(first._modules[names[0]], "packed_weight")


def _only_computes(module: nn.Module) -> bool:
    """Over several GPUs, accelerate hooks every module just to move its input, which is in place by then."""
    if module._forward_hooks or module._forward_pre_hooks or any(p is not None for p in module._parameters.values()):
        return False
    hook = vars(module).get("_hf_hook")
    if "forward" not in vars(module):
        return True
    return type(hook).__name__ == "AlignDevicesHook" and not vars(hook)["offload"]


def _tables(experts: nn.Module) -> tuple[WeightTable, WeightTable] | None:
    weights = list(map(_projections, experts._modules.values()))
    if not all(weights) or len({type(getattr(expert, "act_fn", None)) for expert in experts.children()}) > 1:
        return None
    gate, up, down = zip(*weights)
    hidden, inner = gate[0].layout.in_features, gate[0].layout.out_features
    if (down[0].layout.in_features, down[0].layout.out_features) != (inner, hidden):
        return None
    if gate[0].qweight.is_meta or gate[0].qweight.device != down[0].qweight.device:
        return None
    inward, outward = weight_table([gate, up]), weight_table([down])
    return None if inward is None or outward is None else (inward, outward)


def _projections(expert: Any) -> list[Packed]:
    """Empty unless the expert is three packed layers and an activation that has no tensors of its own."""
    layers = [getattr(expert, name) for name in getattr(expert, "projection_names", ())]
    # PEFT's wrappers are asked by their class: they would pass the question on to the layer inside.
    weights = [layer.packed_weight() if hasattr(type(layer), "packed_weight") else None for layer in layers]
    has_state = any(child.state_dict() for child in expert.children() if child not in layers) if layers else True
    return [] if has_state or any(weight is None for weight in weights) else weights  # type: ignore[return-value]


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
