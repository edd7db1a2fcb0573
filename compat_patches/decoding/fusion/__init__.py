"""The fused route: gives a shadow's norms, MLPs, attention, routers and LoRA our kernels as their `forward`.

A module is recognised by what it computes, not by its class. Its own code is run on the CPU, with stubs for its layers
and with values large enough to meet any clamp. It is fused only if it gives just what the kernels would.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.triton.matmul.merged import MergedLinear
from ...kernels.triton.matmul.weight_table import NotGroupable
from ...kernels.triton.runtime.fixed_weights import are_weights_fixed, fixed_weights
from ...layers.binding import kernel_dtype
from ..attention import Attend
from ..frontend import Frontend
from ..recurrence import Padding
from .attention import fused_attention
from .delta_rule import fused_delta_rule
from .dense import dense_side_by_side
from .latent import fused_latent_attention
from .lora import base_and_adapter, fused_lora, with_adapters
from .mlp import fused_mlp
from .norm import Residuals, fused_norm
from .probing import Proofs
from .router import fused_router
from .shared_expert import fused_shared_expert

_MOST_MERGED = 3  # weights in one launch


class Fusion:
    def __init__(self, attend: Attend, frontend: Frontend) -> None:
        self.residuals = Residuals()
        self.padding: Padding | None = None  # of the present step
        self.merged: list[object] = []  # their tables must live as long as the graph
        self.counts = dict.fromkeys(("norms", "MLPs", "attention layers"), 0)
        proofs = Proofs()
        self._fusers: dict[str, Callable[[nn.Module], Any]] = {
            "norms": lambda module: fused_norm(module, self.residuals),
            "MLPs": lambda module: fused_mlp(module, self._side_by_side),
            "attention layers": lambda module: fused_attention(module, self._side_by_side, attend, frontend),
            "latent attention layers": lambda module: fused_latent_attention(
                module, self._side_by_side, attend, frontend
            ),
            "gated delta layers": lambda module: fused_delta_rule(
                module, self._side_by_side, frontend, proofs, lambda: self.padding
            ),
            "routers": lambda module: fused_router(module, proofs),
            "shared experts": lambda module: fused_shared_expert(module, self.merged),
            "LoRA layers": fused_lora,
        }

    def fuse(self, shadow: nn.Module) -> None:
        """Call for each module, after its children."""
        for kind, fuser in self._fusers.items():
            if (forward := fuser(shadow)) is not None:
                vars(shadow).update(forward=_unless_parametrized(shadow, forward), fused=forward)
                self.counts[kind] = self.counts.get(kind, 0) + 1
                return
        if type(shadow) is nn.Linear:
            vars(shadow)["forward"] = _unless_parametrized(shadow, dense_side_by_side([shadow], shadow.forward))

    def dismantle(self) -> None:
        """Its fusers call back into it, and that cycle would keep weights until the next collection."""
        vars(self.residuals).clear()
        vars(self).clear()

    def _side_by_side(self, layers: Sequence[Any]) -> Callable[[Tensor], Tensor]:
        """A function that gives the layers' outputs for one input, in one launch if their weights allow."""

        def one_by_one(x: Tensor) -> Tensor:
            return layers[0](x) if len(layers) == 1 else torch.cat([layer(x) for layer in layers], -1)

        bases, adapters = zip(*map(base_and_adapter, layers))
        weights = [base.packed_weight() for base in bases if hasattr(type(base), "packed_weight")]
        if not 1 < len(layers) <= _MOST_MERGED:
            return one_by_one
        if len(weights) < len(layers):
            return dense_side_by_side(layers, one_by_one)
        try:
            merged = MergedLinear(weights)
        except NotGroupable:
            return one_by_one
        self.merged.append(merged)

        def of_bases(x: Tensor) -> Tensor:
            dtype, *others = {kernel_dtype(base, x.dtype) for base in bases}
            is_alike = not others and dtype is not None
            if is_alike and (out := merged(x.to(dtype))) is not None:
                return out.to(x.dtype)
            with fixed_weights(not is_alike and are_weights_fixed()):  # a stand-in needs no loops of its own
                return torch.cat([base(x) for base in bases], -1)

        return with_adapters(of_bases, adapters, [weight.layout.out_features for weight in weights], one_by_one)


def _unless_parametrized(shadow: nn.Module, fused: Callable[..., Any]) -> Callable[..., Any]:
    """PEFT's `target_parameters` gives a module another weight for the length of a call, and with it another class."""
    kind, own = type(shadow), shadow.forward
    return lambda *args, **kwargs: (fused if type(shadow) is kind else own)(*args, **kwargs)
