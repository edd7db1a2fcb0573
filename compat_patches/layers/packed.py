"""How a block of experts reads the weights of a quantized layer, whichever library's class it is."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..kernels.layouts import Layout


class Packed(NamedTuple):
    """What a layer's `packed_weight()` returns, in the order of `quantized_linear`'s arguments.

    The method returns None while something other than our kernels serves the layer.
    """

    layout: Layout
    qweight: Tensor
    scales: Tensor
    zeros: Tensor
    g_idx: Tensor | None
    bias: Tensor | None
