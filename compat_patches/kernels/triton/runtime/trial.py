"""What a kernel's check works with: sample inputs, poisoned outputs, launches, and a comparison with the reference.

Inputs are made on the CPU, and so is the reference. That needs no other kernel of the GPU, nor cuBLAS.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...device import GpuInfo
from .compiled import CompiledKernel, Grid

_POISON = 255  # such bytes are NaN in every float, and -1 in every integer
_FENCE = 512  # bytes on either side of an output


class Mismatch(Exception):
    """A kernel has disagreed with its reference."""


class Trial:
    """One check of one variant."""

    def __init__(self, variant: CompiledKernel, device: torch.device, gpu: GpuInfo, stream: int) -> None:
        self.variant, self.device, self.gpu, self._stream = variant, device, gpu, stream
        self.constexprs, self.dtypes = variant.constexprs, variant.dtypes
        self.generator = torch.Generator().manual_seed(0)  # the user's random state is not ours to advance
        self._fenced: list[Tensor] = []

    def normal(self, *shape: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator, dtype=torch.float32) * scale).to(dtype)

    def uniform(self, *shape: int) -> Tensor:
        """From 0 to 1."""
        return torch.rand(shape, generator=self.generator, dtype=torch.float32)

    def integers(self, *shape: int, below: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randint(below, shape, generator=self.generator, dtype=dtype)

    def permutation(self, length: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randperm(length, generator=self.generator, dtype=dtype)

    def put(self, tensor: Tensor) -> Tensor:
        """On the GPU, for an input that the kernel changes or finds by its address. `launch` moves the others."""
        return tensor.contiguous().to(self.device)

    def output(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Poisoned memory on the GPU, so that an element that is not written shows. So does a write just beside it."""
        memory = self.put(torch.full((math.prod(shape) * dtype.itemsize + 2 * _FENCE,), _POISON, dtype=torch.uint8))
        self._fenced.append(memory)
        return memory[_FENCE : len(memory) - _FENCE].view(dtype).view(shape)

    def launch(self, grid: Grid, tensors: Sequence[Tensor], numbers: Sequence[float] = ()) -> None:
        assert tuple(tensor.dtype for tensor in tensors) == self.dtypes
        on_gpu = list(map(self.put, tensors))
        self.variant.launch(grid, self._stream, on_gpu, numbers)
        for memory in self._fenced:
            if (memory[:_FENCE].cpu() != _POISON).any() or (memory[-_FENCE:].cpu() != _POISON).any():
                raise Mismatch("it wrote outside its output")
        self._fenced.clear()

    def expect(self, got: Tensor, want: Tensor, slack: float = 1.0) -> None:
        """Judges the worst element. Where `want` is NaN, the poison must be left. A `slack` of 0 allows no rounding.

        An element may be off by two units in the last place of itself plus four typical elements of its row. That
        leaves room for a sum whose terms were rounded.
        """
        assert got.shape == want.shape, (got.shape, want.shape)
        tolerance = slack * max(2 * torch.finfo(got.dtype).eps, 1e-5) if got.is_floating_point() else 0
        got, want = got.cpu().double(), want.cpu().double()
        sizes = want.nan_to_num(0.0, 0.0, 0.0).abs()
        allowed = tolerance * (sizes + 4 * sizes.square().mean(-1, keepdim=True).sqrt())
        is_wrong = ~(((got - want).abs() <= allowed) | (got == want) | (got.isnan() & want.isnan()))
        if is_wrong.any():
            place = tuple(is_wrong.nonzero()[0].tolist())
            count = f"{int(is_wrong.sum())} of {want.numel()} elements are wrong"
            raise Mismatch(f"{count}: {list(place)} is {got[place]:.4g}, not {want[place]:.4g}")
