"""Separate experts for the families whose arithmetic is not down(act_fn(gate(x)) * up(x)) under top-k routing."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn


class UngatedExpert(nn.Sequential):
    def __init__(self, projections: dict[str, nn.Module], act_fn: nn.Module) -> None:
        super().__init__()
        up, down = projections.items()
        for name, module in (up, ("act_fn", act_fn), down):
            self.add_module(name, module)


class OwnGateExpert(nn.Module):
    """`apply_gate` is the family's own, and takes the gate's and the up projection's outputs as one tensor."""

    def __init__(
        self, projections: dict[str, nn.Module], apply_gate: Callable[[Tensor], Tensor], interleaved: bool
    ) -> None:
        super().__init__()
        for name, projection in projections.items():
            self.add_module(name, projection)
        self.apply_gate, self.interleaved = apply_gate, interleaved

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.children()
        both = torch.stack([gate(x), up(x)], -1 if self.interleaved else -2).flatten(-2)
        return down(self.apply_gate(both))  # type: ignore[no-any-return]


class EvenlySplitExperts(nn.ModuleList):
    """Llama 4 gives its experts one equal run of rows each, already weighted."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        runs = hidden_states.reshape(len(self), -1, hidden_states.shape[-1])
        return torch.cat([expert(rows) for expert, rows in zip(self, runs)])
