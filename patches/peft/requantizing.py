"""PEFT merges into bitsandbytes' layers by quantizing each sum again. Here that keeps the adapter, and is undone."""

from __future__ import annotations

from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat_patches.editor import Editor, Function
from compat_patches.record import Unrelated

from .._shared.scoped import setting
from ..bitsandbytes.rounding import round_again, values_of

_UNMERGED = "_unmerged_base"  # on PEFT's layer
_changing: ContextVar[Any] = ContextVar("changing", default=None)  # the layer whose new weight is being made


def round_without_bias(module: ModuleType, editor: Editor) -> None:
    for name in ("Params4bit", "Int8Params"):
        editor.wrap(f"{name}._quantize", _keeping_the_change, ("self", "device"))


def watch_merges(module: ModuleType, editor: Editor) -> None:
    kinds = {name: kind for name, kind in vars(module).items() if isinstance(kind, type)}
    own = [name for name, kind in kinds.items() if kind.__module__ == module.__name__]
    if not (merging := [name for name in own if {"merge", "unmerge"} <= vars(kinds[name]).keys()]):
        raise Unrelated
    for name in merging:
        editor.wrap(f"{name}.merge", _remembering_the_base, ("self",))
        editor.wrap(f"{name}.unmerge", _restoring_the_base, ("self",))


def _keeping_the_change(original: Function) -> Function:
    def quantize(self: Any, device: Any) -> Any:
        if (layer := _changing.get()) is None or self.shape != (layer.out_features, layer.in_features):
            return original(self, device)
        self.data = target = self.data.to(device)
        weight = original(self, device)
        round_again(weight, target, values_of(layer), seed=_checksum(layer))  # the layer still has its old weight
        return weight

    return quantize


def _remembering_the_base(original: Function) -> Function:
    def merge(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (layer := _quantized_base(self)) is None:
            return original(self, *args, **kwargs)
        base = _remembered(self, layer) if self.merged else _Base.of(layer)
        with setting(_changing, layer):
            result = original(self, *args, **kwargs)
        vars(self)[_UNMERGED] = (base, _checksum(layer)) if base and self.merged else None
        return result

    return merge


def _restoring_the_base(original: Function) -> Function:
    def unmerge(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (layer := _quantized_base(self)) is None or not self.merged:
            return original(self, *args, **kwargs)
        base = _remembered(self, layer)
        with setting(_changing, None if base else layer):
            result = original(self, *args, **kwargs)  # also for its own records
        if base:
            base.put_into(layer)
        vars(self)[_UNMERGED] = None
        return result

    return unmerge


class _Base(NamedTuple):
    """A layer's tensors. The codes wait on the host."""

    codes: Tensor
    scales: Any  # a `QuantState` at 4 bits
    bias: Tensor | None

    @staticmethod
    def of(layer: Any) -> _Base:
        weight, bias = layer.weight, None if layer.bias is None else layer.bias.detach().clone()
        if hasattr(weight, "quant_state"):
            return _Base(weight.data.cpu(), weight.quant_state, bias)
        return _Base(weight.data.cpu(), layer.state.SCB if weight.SCB is None else weight.SCB, bias)

    def put_into(self, layer: Any) -> None:
        weight = layer.weight
        weight.data = self.codes.to(weight.device)
        if isinstance(self.scales, Tensor):
            weight.CB, weight.SCB = weight.data, self.scales.to(weight.device)
        else:
            self.scales.to(weight.device)
            weight.quant_state = layer.quant_state = self.scales
        if self.bias is not None:
            layer.bias.data = self.bias.to(layer.bias)


def _quantized_base(adapted: Any) -> Any:
    layer = adapted.get_base_layer() if hasattr(adapted, "get_base_layer") else None
    weight: Any = getattr(layer, "_parameters", {}).get("weight")
    is_quantized = getattr(weight, "quant_state", None) is not None or (
        hasattr(weight, "SCB") and weight.dtype is torch.int8
    )
    return layer if is_quantized and isinstance(layer, torch.nn.Linear) else None


def _remembered(adapted: Any, layer: Any) -> _Base | None:
    """None if the merged weight has been changed since, as by `load_state_dict`."""
    base, checksum = vars(adapted).get(_UNMERGED) or (None, None)
    return base if base and checksum == _checksum(layer) else None


def _checksum(layer: Any) -> int:
    return sum(int(part.sum()) for part in layer.weight.data.reshape(-1).view(torch.uint8).split(1 << 24))
