"""The gated activation between an MLP's projections.

    out[row, :N] = activation(gate_up[row, :N]) * gate_up[row, N:]
"""

import triton
import triton.language as tl

from .hopper import pdl_hand_over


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
