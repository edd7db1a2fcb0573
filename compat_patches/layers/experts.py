"""Experts whose weights are separate layers, as a quantized checkpoint stores them, and the blocks that hold them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..torch_internals import without_compiling
from .moe import grouped_forward
from .tracing import is_compiling


class GatedExpert(nn.Module):
    """down(act_fn(gate(x)) * up(x)). `projections` holds gate, up and down, in that order, under their own names."""

    def __init__(self, projections: dict[str, nn.Module], act_fn: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.projection_names = tuple(projections)
        for name, projection in projections.items():
            self.add_module(name, projection)
        self.act_fn = act_fn

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = (getattr(self, name) for name in self.projection_names)
        return down(self.act_fn(gate(x)) * up(x))  # type: ignore[no-any-return]


class UngatedExpert(nn.Sequential):
    """down(act_fn(up(x)))."""

    def __init__(self, projections: dict[str, nn.Module], act_fn: nn.Module) -> None:
        super().__init__()
        up, down = projections.items()
        for name, module in (up, ("act_fn", act_fn), down):
            self.add_module(name, module)

    @property
    def projection_names(self) -> tuple[str, ...]:
        return tuple(name for name in self._modules if name != "act_fn")

    def forward(self, input: Tensor) -> Tensor:
        up, act_fn, down = self._modules.values()
        return down(act_fn(up(input)))  # type: ignore[no-any-return]


class OwnGateExpert(nn.Module):
    """`apply_gate` is the family's own, and takes the gate's and the up projection's outputs as one tensor."""

    def __init__(
        self, projections: dict[str, nn.Module], apply_gate: Callable[[Tensor], Tensor], interleaved: bool
    ) -> None:
        super().__init__()
        for name, projection in projections.items():
            self.add_module(name, projection)
        self.apply_gate, self.interleaved = apply_gate, interleaved

    @property
    def projection_names(self) -> tuple[str, ...]:
        return tuple(self._modules)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.children()
        both = torch.stack([gate(x), up(x)], -1 if self.interleaved else -2).flatten(-2)
        return down(self.apply_gate(both))  # type: ignore[no-any-return]


class Experts(nn.ModuleList):
    """Any modules from hidden states to hidden states, called as transformers 5 calls its fused experts."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if top_k_weights.shape != top_k_index.shape:  # on transformers 5.0, some routers give a weight for every expert
            top_k_weights = top_k_weights.gather(-1, top_k_index)
        run = _run_uncompiled if is_compiling() else Experts._run
        return run(self, hidden_states, top_k_index, top_k_weights)

    def _run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        # The patch `transformers.grouped-experts` adds this attribute to the class.
        if (
            hasattr(self, "use_grouped_kernel")
            and (out := grouped_forward(self, x, topk_ids, topk_weights, may_train=True)) is not None
        ):
            return out
        total = torch.zeros_like(x)
        for number in topk_ids.unique().tolist():
            if 0 <= number < len(self):
                token, rank = torch.where(topk_ids == number)
                share = self[number](x[token]) * topk_weights[token, rank, None]
                total.index_add_(0, token, share.to(total.dtype))
        return total


# One break of torch.compile's graph for the block, where the loop would cause one for each expert.
_run_uncompiled: Callable[..., Tensor] = without_compiling(Experts._run)


class EvenlySplitExperts(nn.ModuleList):
    """Llama 4 gives its experts one equal run of rows each, already weighted."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        runs = hidden_states.reshape(len(self), -1, hidden_states.shape[-1])
        return torch.cat([expert(rows) for expert, rows in zip(self, runs)])
