"""The gated activation between an MLP's projections.

    out[row, :N] = activation(gate_up[row, :N]) * gate_up[row, N:]
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ..language.hopper import pdl_hand_over
from ..runtime.launcher import CompiledKernel, Device
from ..runtime.options import ELEMENTWISE_BLOCK_N, for_elementwise


@triton.jit(do_not_specialize=["N"])
def gated_activation_kernel(
    gate_up: tl.tensor, out: tl.tensor, N: tl.tensor, ACTIVATION: tl.constexpr, N_ALIGN: tl.constexpr,
    BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    pdl_hand_over(USE_PDL)
    N = N // N_ALIGN * N_ALIGN
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    gate = tl.load(gate_up + row * 2 * N + column, mask=column < N, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * N + column, mask=column < N, other=0.0).to(tl.float32)
    if ACTIVATION == "silu":
        opening = tl.sigmoid(gate)
    else:  # GELU's approximation by tanh, since (1 + tanh(y)) / 2 = sigmoid(2 y)
        opening = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    tl.store(out + row * N + column, gate * opening * up, mask=column < N)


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
