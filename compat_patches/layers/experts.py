"""A block of experts whose weights are separate layers, as a quantized checkpoint stores them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn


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


class Experts(nn.ModuleList):
    """Any modules from hidden states to hidden states, called as transformers 5 calls its fused experts."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states)
        for number in top_k_index.unique().tolist():
            if 0 <= number < len(self):
                token, rank = torch.where(top_k_index == number)
                share = self[number](hidden_states[token]) * top_k_weights[token, rank, None]
                total.index_add_(0, token, share.to(total.dtype))
        return total
