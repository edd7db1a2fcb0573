"""What every format has in common.

A weight has K inputs and N outputs, and is stored as small integer codes. Along one axis the codes fall into groups,
and a group shares a scale and a zero point:  weight = (code - zero) * scale.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .bit_fields import ceil_div

INPUTS, OUTPUTS = 0, 1  # the axes of a [K, N] weight
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    optional: bool = False


class Unpacked(NamedTuple):
    """A weight with one number in each element, whatever its format."""

    codes: Tensor  # [K, N]
    scales: Tensor  # [groups, length of the axis that is not grouped]
    zeros: Tensor  # as the scales
    group_index: Tensor  # the group of each position along the grouped axis


@dataclass(frozen=True)
class Layout(ABC):
    """A subclass is a format. An instance is that format at one layer's sizes, and holds no tensors."""

    name: ClassVar[str]
    supported_bits: ClassVar[tuple[int, ...]]
    tensor_names: ClassVar[dict[str, str]]  # a field of `PackedWeight` -> what checkpoints call it
    grouped_axis: ClassVar[int] = INPUTS
    # The format whose codes this one holds in another order. Its field `g_idx` is then the order of the inputs.
    reorders: ClassVar[type[Layout] | None] = None

    bits: int
    in_features: int
    out_features: int
    group_size: int

    @abstractmethod
    def tensor_specs(self) -> dict[str, TensorSpec]:
        """The tensors of this format, by the field of `PackedWeight` that holds each."""

    @abstractmethod
    def size_multiples(self) -> tuple[int, int]:
        """What must divide the number of inputs, and of outputs."""

    @abstractmethod
    def unpack_codes(self, qweight: Tensor, start: int, stop: int) -> Tensor:
        """The [stop - start, N] codes of these inputs. `start` is a multiple of 32."""

    @abstractmethod
    def pack_codes(self, codes: Tensor) -> Tensor: ...

    @abstractmethod
    def unpack_zeros(self, zeros: Tensor) -> Tensor: ...

    @abstractmethod
    def pack_zeros(self, zeros: Tensor) -> Tensor: ...

    def masked_codes(self, qweight: Tensor, start: int, stop: int) -> Tensor:
        """`unpack_codes` with less work: each code may stay where it is in its word, and the outputs out of order.

        The next two make up for that:  x @ codes == arrange_sums(scale_inputs(x) @ masked_codes)
        """
        return self.unpack_codes(qweight, start, stop)

    def scale_inputs(self, x: Tensor) -> Tensor:
        return x

    def arrange_sums(self, sums: Tensor) -> Tensor:
        return sums

    @property
    def shape(self) -> tuple[int, int]:
        return self.in_features, self.out_features

    @property
    def groups(self) -> int:
        return ceil_div(self.shape[self.grouped_axis], self.group_size)

    def arguments(self) -> tuple[int, ...]:
        """What the class is called with to make this layout."""
        return self.bits, self.in_features, self.out_features, self.group_size

    def original(self) -> Layout:
        """The layout from before any reordering."""
        return self.reorders(*self.arguments()) if self.reorders else self

    def plain_group_index(self, device: torch.device) -> Tensor:
        """The group of each position along the grouped axis, unless a `g_idx` says otherwise."""
        return torch.arange(self.shape[self.grouped_axis], dtype=torch.int32, device=device) // self.group_size

    def resized(self, shape: tuple[int, int], groups: int) -> Layout:
        """The same format for a weight of another shape, with that many groups."""
        layout = replace(self, in_features=shape[0], out_features=shape[1])
        if layout.groups != groups:
            layout = replace(layout, group_size=ceil_div(shape[self.grouped_axis], groups))
        return layout

    def check_sizes(self) -> None:
        if self.bits not in self.supported_bits:
            choices = ", ".join(map(str, self.supported_bits))
            raise ValueError(
                f"{self.name.upper()} weights of {self.bits} bits are not supported; the choices are {choices}"
            )
        if min(*self.shape, self.group_size) < 1:
            raise ValueError(f"{self}: sizes must be positive")
        inputs, outputs = self.size_multiples()
        if self.in_features % inputs or self.out_features % outputs:
            raise ValueError(f"{self}: inputs must be a multiple of {inputs} and outputs of {outputs}")

    def __str__(self) -> str:
        return (
            f"a {self.bits}-bit {self.name.upper()} layer with {self.in_features} inputs, "
            f"{self.out_features} outputs and group_size={self.group_size}"
        )
