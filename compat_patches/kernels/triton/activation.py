"""activation(gate) * up in one launch."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...formats.bit_fields import ceil_div
from .constexprs import ELEMENTWISE_BLOCK_N, for_elementwise
from .jit.activation import gated_activation_kernel
from .launcher import CompiledKernel, Device


class GatedActivation:
    """`name` is "silu" or "gelu_tanh". Call it with the [..., 2 * width] outputs of gate and up, side by side."""

    def __init__(self, name: str, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self._width, self._device = width, Device(device)
        constants = for_elementwise(width, self._device.gpu, ACTIVATION=name)
        self.kernel = CompiledKernel(gated_activation_kernel, (dtype, dtype), constants)

    def __call__(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty((*gate_up.shape[:-1], self._width))
        grid = (out.numel() // self._width, ceil_div(self._width, ELEMENTWISE_BLOCK_N), 1)
        self._device.launch(self.kernel, grid, (gate_up, out), (self._width,))
        return out


gated_activation = functools.cache(GatedActivation)
