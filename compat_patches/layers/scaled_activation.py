"""The module that AutoAWQ puts around some activations, and whose scales its checkpoints hold."""

from __future__ import annotations

from torch import Tensor, nn


class ScaledActivation(nn.Module):
    """Where an activation feeds a packed layer directly, AWQ divides its output by that layer's input scales."""

    scales: Tensor

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.act(x) / self.scales
        return out.to(x.dtype)
