"""One layer's packed tensors together with their layout, and what can be done with them in any format."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .bit_fields import ceil_div
from .layout import FLOATS, INPUTS, OUTPUTS, Cut, Layout, Tensors, TensorSpec


class PackedWeight(NamedTuple):
    layout: Layout
    tensors: Tensors  # those that the layout declares, the codes first. An optional one may be left out
    bias: Tensor | None = None

    @property
    def codes(self) -> Tensor:
        return next(iter(self.tensors.values()))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def input_order(self) -> Tensor | None:
        """The input that each row of the codes belongs to, if they were sorted by group."""
        return self.tensors.get("input_order")

    def check(self) -> None:
        """Raises unless the tensors have the layout's shapes and types, and share a device. Reads no values."""
        layout = self.layout
        layout.check_sizes()
        for name, spec in _specs_of(layout):
            if name in self.tensors:
                self._check_tensor(layout.tensor_names.get(name, name), self.tensors[name], spec)
            elif not spec.optional:
                raise ValueError(f"{layout.tensor_names.get(name, name)} is missing, and {layout} needs it")
        if self.bias is not None:
            self._check_tensor("bias", self.bias, TensorSpec((layout.out_features,), FLOATS))

    def check_input(self, x: Tensor) -> None:
        self._check_tensor("the input", x, TensorSpec((*x.shape[:-1], self.layout.in_features), FLOATS))

    def _check_tensor(self, name: str, tensor: Tensor, spec: TensorSpec) -> None:
        spec.check(name, tensor, self.layout)
        if tensor.device != self.device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} is on {tensor.device} "
                f"and {next(iter(self.tensors))} is on {self.device}"
            )

    def is_act_order(self) -> bool:
        return self.layout.is_act_order(self.tensors)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The dense [K, N] weight, by plain torch."""
        return self.layout.dequantize(self.tensors, dtype)

    def slice(self, axis: int, start: int, stop: int) -> tuple[PackedWeight, dict[str, int]]:
        """Some of the inputs or of the outputs, and the dimension along which each tensor was cut, if it was.

        It is cut from the packed words, so nothing is unpacked or rounded, and the tensors may be views.
        Slices of the inputs add up, so the caller must add the bias of only one.
        """
        layout, whole, cuts = self.layout.prepare_slice(self.tensors, axis, start, stop)
        edges = [edge for edge in (start, stop) if edge != self.layout.shape[axis]]
        for name, cut in cuts.items():
            if any(edge % cut.weights for edge in edges):
                raise ValueError(
                    f"{layout.tensor_names.get(name, name)} can be cut only at multiples of {cut.weights} "
                    f"{'inputs' if axis == INPUTS else 'outputs'}, not from {start} to {stop}"
                )
        tensors = {name: _part(t, cuts[name], start, stop) if name in cuts else t for name, t in whole.items()}
        dims, bias = {name: cut.dim for name, cut in cuts.items()}, self.bias
        if bias is not None and axis == OUTPUTS:
            dims["bias"], bias = 0, bias[start:stop]
        part = PackedWeight(layout, tensors, bias)
        part.check()
        return part, dims


@functools.cache
def _specs_of(layout: Layout) -> list[tuple[str, TensorSpec]]:
    """A large model checks tens of thousands of weights as it loads."""
    return list(layout.tensor_specs().items())


def _part(tensor: Tensor, cut: Cut, start: int, stop: int) -> Tensor:
    first, end = (ceil_div(edge * cut.entries, cut.weights) for edge in (start, stop))
    return tensor.narrow(cut.dim, first, end - first)
