"""What a back end is asked, and what it gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Optional, Protocol

import torch
from torch import Tensor

from ..formats import Layout, PackedWeight

# Multiplies an input like the one that it was made for, with no checks of the weight. None if it cannot do so now.
CachedLaunch = Callable[[Tensor], Optional[Tensor]]
CachedDequantize = Callable[[], Optional[Tensor]]  # likewise, for the dense weight


class WeightSpec(NamedTuple):
    """All that a kernel depends on in a weight. Layers with the same spec share one kernel."""

    layout: Layout
    act_order: bool
    has_bias: bool
    dtypes: tuple[torch.dtype, ...]  # of the operands
    device: torch.device

    @staticmethod
    def of(weight: PackedWeight) -> WeightSpec:
        """Raises if the tensors do not fit their layout."""
        weight.check()
        act_order = weight.is_act_order()
        dtypes = tuple([tensor.dtype for tensor in operands(weight, act_order)])
        return WeightSpec(weight.layout, act_order, weight.bias is not None, dtypes, weight.device)


def operands(weight: PackedWeight, act_order: bool) -> tuple[Tensor, ...]:
    """The layout's operands for a compiled kernel, and then the bias. The second stands in for a bias that is absent.

    For an affine format they are (qweight, scales, zeros, g_idx, bias).
    """
    own = weight.layout.operands(weight.tensors, act_order)
    return *own, own[:2][-1] if weight.bias is None else weight.bias


class LinearKernel(ABC):
    """Computes with weights of one spec, and inputs of one dtype. It holds no tensors."""

    @abstractmethod
    def matmul(self, x: Tensor, weight: PackedWeight, keep_scratch: bool = True) -> Tensor:
        """x @ weight + bias in the dtype of x, summed in float32 in a fixed order.

        Without `keep_scratch`, no allocation but the result outlives the call.
        """

    @abstractmethod
    def dequantize(self, weight: PackedWeight) -> Tensor:
        """The dense [K, N] weight."""

    def cached_launch(self, like: Tensor, weight: PackedWeight) -> CachedLaunch | None:
        """A quicker way to repeat a call, valid while the weight's tensors stay where they are."""
        return None

    def cached_dequantize(self, weight: PackedWeight) -> CachedDequantize | None:
        """The same for `dequantize`."""
        return None


class Unavailable(Exception):
    """A back end has found only while making a kernel that it cannot. The message says why."""


class BackEnd(Protocol):
    """A module with these two functions."""

    def obstacle(self, spec: WeightSpec, dtype: torch.dtype, preference: str) -> str | None:
        """Why this back end cannot take such a weight, if so."""

    def linear_kernel(self, spec: WeightSpec, dtype: torch.dtype) -> LinearKernel:
        """May raise `Unavailable`."""
