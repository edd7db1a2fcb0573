"""One layer, from its inputs to its packed weight. auto-gptq chooses the codes, and we pack them."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from compat_patches.formats import GptqLayout, PackedWeight

from ..._shared.quantizing.layer_names import naming

_SMALLEST_SCALE = 2.0**-24  # in float16


def matrix_of(layer: Any) -> Tensor:
    """[outputs, inputs]. GPT-2's Conv1D stores it the other way round."""
    weight: Tensor = layer.weight.data
    return weight if isinstance(layer, nn.Linear) else weight.T


def hessian_bytes(layer: nn.Module) -> int:
    return 4 * matrix_of(layer).shape[1] ** 2


class LayerSolver:
    def __init__(self, name: str, layer: Any, settings: Any, zero_offset: int) -> None:
        self._name, self._layer, self._settings = name, layer, settings
        outputs, inputs = matrix_of(layer).shape
        group_size = inputs if settings.group_size == -1 else min(settings.group_size, inputs)
        self._layout = GptqLayout(settings.bits, inputs, outputs, group_size, zero_offset)
        # The solver writes its result into this layer. In float32, the codes can be read back from it exactly.
        self._result = nn.Linear(inputs, outputs, bias=False, device="meta")
        self._result.weight = nn.Parameter(matrix_of(layer), requires_grad=False)
        self._gptq = importlib.import_module("auto_gptq.quantization").GPTQ(self._result)
        self._gptq.quantizer.configure(settings.bits, perchannel=True, sym=settings.sym)

    def observe(self, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        """A forward pre-hook."""
        if args[0].numel():
            self._gptq.add_batch(args[0].reshape(-1, self._layout.in_features), None)

    def solve(self) -> PackedWeight:
        settings, layout, gptq = self._settings, self._layout, self._gptq
        weight, order = matrix_of(self._layer).float(), torch.arange(layout.in_features, device=gptq.H.device)
        if getattr(settings, "act_group_aware", False) and not settings.desc_act:
            order = _group_aware_order(gptq.H.diagonal(), layout.group_size)
            gptq.H = gptq.H[order[:, None], order]
        self._result.weight.data = weight[:, order]
        with naming({self._result: self._name}):
            scales, zeros, groups = gptq.fasterquant(
                percdamp=settings.damp_percent, group_size=layout.group_size, actorder=settings.desc_act
            )
        codes = (self._result.weight / scales[:, groups.long()] + zeros[:, groups.long()]).round().int()
        # Back from the order of solving to the layer's own.
        inputs, places = order.argsort(), order[:: layout.group_size].argsort()
        group_index = groups if settings.desc_act else layout.plain_group_index(codes.device)
        scales = scales.T[places].clamp(min=_SMALLEST_SCALE).half()
        if not scales.isfinite().all():
            raise ValueError(f"Cannot quantize {self._name}: its weights are too large for scales in float16.")
        bias = None if self._layer.bias is None else self._layer.bias.data
        return layout.pack(codes.T[inputs], scales, zeros.T[places].int(), group_index.int().clone())._replace(
            bias=bias
        )


def _group_aware_order(importance: Tensor, group_size: int) -> Tensor:
    """The busiest inputs first, as in act-order, but each group stays together and so needs no g_idx to be run."""
    whole = len(importance) // group_size * group_size  # a shorter last group keeps its place
    ranked, within = importance[:whole].view(-1, group_size).sort(dim=1, descending=True, stable=True)
    groups = ranked[:, 0].argsort(descending=True, stable=True)
    rest = torch.arange(whole, len(importance), device=importance.device)
    return torch.cat([(groups[:, None] * group_size + within[groups]).flatten(), rest])
