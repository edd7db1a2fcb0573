"""The activation between an MLP's projections. A program takes a stretch of one row.

    out[row, :N] = function(gate[row]) * up[row]        or, without a gate,  function(x[row])
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..language.hopper import pdl_hand_over
from ..runtime.compiled import CompiledKernel
from ..runtime.launcher import device_for
from ..runtime.options import ELEMENTWISE_BLOCK_N, for_elementwise, half_dtypes
from ..runtime.registry import register
from ..runtime.trial import Trial

_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda x, alpha: x * torch.sigmoid(alpha * x),
    "gelu_tanh": lambda x, alpha: torch.nn.functional.gelu(x, approximate="tanh"),
    "relu2": lambda x, alpha: x.relu().square(),
}


class Activation(NamedTuple):
    """Its input is the gate's and the up projection's outputs, side by side or else in alternate columns.

    gpt-oss has `Activation("silu", is_interleaved=True, alpha=1.702, limit=7.0, up_offset=1.0)`.
    """

    function: str  # "silu", "gelu_tanh" or "relu2"
    is_gated: bool = True
    is_interleaved: bool = False
    alpha: float = 1.0  # SiLU becomes x * sigmoid(alpha * x)
    limit: float = math.inf  # the gate is clamped from above, and `up` from both sides
    up_offset: float = 0.0  # is added to `up` after that

    def __call__(self, x: Tensor) -> Tensor:
        """In plain torch."""
        gate, up = x, None
        if self.is_gated:
            gate, up = (x[..., ::2], x[..., 1::2]) if self.is_interleaved else x.chunk(2, -1)
        out = _FUNCTIONS[self.function](gate.clamp(max=self.limit), self.alpha)
        return out if up is None else out * (up.clamp(-self.limit, self.limit) + self.up_offset)


@triton.jit(do_not_specialize=["N", "early"])
def activation_kernel(
    x: tl.tensor, out: tl.tensor, N: tl.tensor, early: tl.tensor, FUNCTION: tl.constexpr, GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr, ALPHA: tl.constexpr, CLAMPED: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
    N_ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    pdl_hand_over(USE_PDL, early)
    N = N // N_ALIGN * N_ALIGN
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    if not GATED:
        gate = tl.load(x + row * N + column, mask=column < N, other=0.0).to(tl.float32)
    elif INTERLEAVED:
        place = tl.program_id(1) * 2 * BLOCK_N + tl.arange(0, 2 * BLOCK_N)
        both = tl.load(x + row * 2 * N + place, mask=place < 2 * N, other=0.0).to(tl.float32)
        gate, up = tl.split(tl.reshape(both, (BLOCK_N, 2)))
    else:
        gate = tl.load(x + row * 2 * N + column, mask=column < N, other=0.0).to(tl.float32)
        up = tl.load(x + (row * 2 + 1) * N + column, mask=column < N, other=0.0).to(tl.float32)
    if CLAMPED:  # `tl.minimum` would lose a NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
    if FUNCTION == "silu":
        result = gate * tl.sigmoid(gate * ALPHA)
    elif FUNCTION == "gelu_tanh":  # since (1 + tanh(y)) / 2 = sigmoid(2 y)
        result = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        tl.static_assert(FUNCTION == "relu2")
        result = tl.where(gate < 0, 0.0, gate * gate)
    if GATED:
        if CLAMPED:
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        if UP_OFFSET != 0:
            up += UP_OFFSET
        result *= up
    tl.store(out + row * N + column, result, mask=column < N)


class GatedActivation:
    """`width` is that of the output. A name stands for the `Activation` with that function and no options."""

    def __init__(self, activation: "Activation | str", width: int, dtype: torch.dtype, device: torch.device) -> None:
        activation = Activation(activation) if isinstance(activation, str) else activation
        if activation.function not in _FUNCTIONS:
            raise ValueError(f"there is no activation {activation.function!r}; the choices are {', '.join(_FUNCTIONS)}")
        self._width, self._device = width, device_for(device)
        self.kernel = self._device.shared(_variant(activation, width, dtype, self._device.gpu))

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty((*x.shape[:-1], self._width))
        grid = (out.numel() // self._width, ceil_div(self._width, ELEMENTWISE_BLOCK_N), 1)
        self._device.launch(self.kernel, grid, (x, out), (self._width, self._device.hands_over_early))
        return out


gated_activation = functools.cache(GatedActivation)


def _variant(activation: Activation, width: int, dtype: torch.dtype, gpu: GpuInfo) -> CompiledKernel:
    is_clamped = activation.limit < math.inf
    constexprs = for_elementwise(
        width, gpu, FUNCTION=activation.function, GATED=activation.is_gated, INTERLEAVED=activation.is_interleaved,
        ALPHA=float(activation.alpha), CLAMPED=is_clamped, LIMIT=float(activation.limit) if is_clamped else 0.0,
        UP_OFFSET=float(activation.up_offset),
    )
    return CompiledKernel(activation_kernel, (dtype, dtype), constexprs, activation)


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    yield _variant(Activation("silu"), 14336, torch.float16, gpu)
    yield _variant(Activation("relu2", is_gated=False), 1856, torch.float16, gpu)
    for activation in (Activation("gelu_tanh"), Activation("silu", True, True, alpha=1.702, limit=7.0, up_offset=1.0)):
        yield _variant(activation, 2880, half_dtypes(gpu)[-1], gpu)


@register(activation_kernel, _examples)
def _check(trial: Trial) -> None:
    activation, width = trial.variant.subject, ELEMENTWISE_BLOCK_N + 3 * trial.constexprs["N_ALIGN"]
    x = trial.normal(3, width * (1 + activation.is_gated), dtype=trial.dtypes[0], scale=4)
    out = trial.output(3, width, dtype=trial.dtypes[1])
    trial.launch((3, 2, 1), (x, out), (width, 1))
    trial.expect(out, activation(x.double()))
