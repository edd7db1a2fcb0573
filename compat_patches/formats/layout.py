"""What every format has in common: it declares its tensors, and says which [K, N] weight they stand for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .bit_fields import ceil_div

INPUTS, OUTPUTS = 0, 1  # the axes of a [K, N] weight
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

FORMATS: dict[str, type[Layout]] = {}  # every subclass that has a name of its own

Tensors = Mapping[str, Tensor]  # one weight's, by the names that its layout declares


class Cut(NamedTuple):
    """How a tensor runs along one axis of the weight: every `weights` positions take `entries` of its dimension."""

    dim: int
    weights: int = 1
    entries: int = 1


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    cuts: tuple[Cut | None, Cut | None] = (None, None)  # along the inputs, and the outputs. None: a slice needs it all
    optional: bool = False
    castable: bool = False  # whether `model.half()` and its like may change its dtype
    any_rank: bool = False  # whether dimensions of size 1 may be added or left out, as files do with a lone scale

    def check(self, name: str, tensor: Tensor, owner: object) -> None:
        if tensor.shape != self.shape and not (self.any_rank and _squeezed(tensor.shape) == _squeezed(self.shape)):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {owner} needs {self.shape}")
        if tensor.dtype not in self.dtypes:
            needed = "a floating-point type" if self.dtypes[: len(FLOATS)] == FLOATS else self.dtypes[0]
            raise TypeError(f"{name} is {tensor.dtype}, but {owner} needs {needed}")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


@dataclass(frozen=True)
class Layout(ABC):
    """A subclass is a format. An instance is that format at one layer's sizes. Its fields are all integers."""

    name: ClassVar[str]
    supported_bits: ClassVar[tuple[int, ...]]
    tensor_names: ClassVar[dict[str, str]] = {}  # what checkpoints call a declared tensor, if not by that name
    grouped_axis: ClassVar[int] = INPUTS
    reorders: ClassVar[type[Layout] | None] = None  # the format whose codes this one holds in another order

    bits: int
    in_features: int
    out_features: int
    group_size: int  # how many weights along the grouped axis share a scale

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FORMATS[cls.name] = cls

    @abstractmethod
    def tensor_specs(self) -> dict[str, TensorSpec]:
        """The tensors of this format, the codes first. Kernels get them in this order."""

    @abstractmethod
    def dequantize(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        """The dense [K, N] weight, by plain torch. It is computed in float32 at least, and rounded once."""

    def size_multiples(self) -> tuple[int, int]:
        """What must divide the number of inputs, and of outputs."""
        return 1, 1

    def is_act_order(self, tensors: Tensors) -> bool:
        """Whether a kernel must look up the group of each input."""
        return False

    def operands(self, tensors: Tensors, act_order: bool) -> list[Tensor]:
        """One for each of a compiled kernel's pointers. The codes stand in for an optional tensor that is absent."""
        names = list(self.tensor_specs())
        return [tensors.get(name, tensors[names[0]]) for name in names]

    def prepare_slice(
        self, tensors: Tensors, axis: int, start: int, stop: int
    ) -> tuple[Layout, Tensors, dict[str, Cut]]:
        """The slice's layout, the whole tensors to take it from, and the cuts of those that it needs only part of."""
        cuts = {name: cut for name, spec in self.tensor_specs().items() if (cut := spec.cuts[axis]) and name in tensors}
        layout = replace(self, **{("in_features", "out_features")[axis]: stop - start})
        return layout, tensors, cuts

    def joined(self, tensors: Tensors, share: Layout) -> Tensors:
        """Undoes `prepare_slice`, for the concatenated tensors of slices that each had the layout `share`."""
        return tensors

    @property
    def shape(self) -> tuple[int, int]:
        return self.in_features, self.out_features

    @property
    def groups(self) -> int:
        return ceil_div(self.shape[self.grouped_axis], self.group_size)

    def arguments(self) -> tuple[int, ...]:
        """What the class is called with to make this layout."""
        return tuple([getattr(self, field.name) for field in fields(self)])

    def original(self) -> Layout:
        """The layout from before any reordering."""
        return self.reorders(*self.arguments()) if self.reorders else self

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
