"""The formats that are stored row by row, as `nn.Linear` stores a dense weight, and have no zero points:

    weight[n, k] = value(code[n, k]) * scale[n, k // group_size]

They all declare `codes` first. The kernels read them in place.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from .layout import Layout, Tensors

_WEIGHTS_PER_BLOCK = 1 << 22  # bounds the temporaries, which are several times the size of what they produce


class RowLayout(Layout):
    @abstractmethod
    def values(self, tensors: Tensors, rows: slice, dtype: torch.dtype) -> Tensor:
        """What the codes of these outputs stand for, as a new [rows, K] tensor."""

    @abstractmethod
    def scales(self, tensors: Tensors, rows: slice, dtype: torch.dtype) -> Tensor:
        """[rows, runs]: a scale for each `run` of inputs."""

    @property
    def run(self) -> int:
        """Every row falls into stretches of so many inputs, each with one scale."""
        return math.gcd(self.group_size, self.in_features) if self.groups > 1 else self.in_features

    def dense_rows(self, tensors: Tensors, dtype: torch.dtype, most_weights: int) -> Iterator[tuple[slice, Tensor]]:
        """Runs of outputs, each with its dense [rows, K] weights. `dtype` is float32 or float64."""
        step = max(1, most_weights // self.in_features)
        for start in range(0, self.out_features, step):
            rows = slice(start, min(start + step, self.out_features))
            block = self.values(tensors, rows, dtype)
            block.view(len(block), -1, self.run).mul_(self.scales(tensors, rows, dtype)[:, :, None])
            yield rows, block

    def dequantize(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        dense = tensors["codes"].new_empty(self.shape[::-1], dtype=dtype)
        for rows, block in self.dense_rows(tensors, torch.promote_types(dtype, torch.float32), _WEIGHTS_PER_BLOCK):
            dense[rows] = block
        return dense.T
