"""A weight's operands as the kernels take them: always six, and then the bias. It needs no Triton."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ....formats import Layout, PackedWeight
from ...interface import WeightSpec, operands

MOST_OPERANDS = 6  # old releases of Triton have no tuples, so a kernel's signature cannot follow the format

# A kernel gets these as bytes, since Triton has no such types before Ada.
_FLOAT8 = {dtype for name, dtype in vars(torch).items() if name.startswith("float8_")}
_T = TypeVar("_T")


def kernel_dtypes(spec: WeightSpec) -> tuple[torch.dtype, ...]:
    return _padded([torch.uint8 if dtype in _FLOAT8 else dtype for dtype in spec.dtypes])


def kernel_operands(
    weight: PackedWeight, act_order: bool, prepare: Callable[[Tensor], Tensor] = lambda tensor: tensor
) -> tuple[Tensor, ...]:
    given = map(prepare, operands(weight, act_order))
    return _padded([tensor.view(torch.uint8) if tensor.dtype in _FLOAT8 else tensor for tensor in given])


def scalar_operands(layout: Layout) -> list[int]:
    """Their positions."""
    return [index for index, spec in enumerate(layout.tensor_specs().values()) if not spec.shape]


def _padded(given: Sequence[_T]) -> tuple[_T, ...]:
    """The codes stand in for the operands that a format lacks."""
    *own, bias = given
    return *own, *[own[0]] * (MOST_OPERANDS - len(own)), bias
