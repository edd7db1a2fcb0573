"""What the kernels ask of a format: its tiles, its traits, and the functions that decode it.

Those functions take the weight's operands as w0 to w5, in the order of `Layout.operands`, and name them as they like.
Any that the format lacks are stand-ins. matmul/jit/__init__.py explains META.

unpack(w0, ..., w5, tile, start, N, K, groups, period, META)
    The tile from k = start on: [BLOCK_N, BLOCK_K / 2] pairs of values in DTYPE, and [BLOCK_N, runs] scales. A run is a
    stretch of k with one scale. This alone gives a format the matmul, grouped and dequantize kernels on every GPU.
columns(tile, N, period, META)
    The output column of each row of a tile, N or more for none.
column_scales(w0, ..., w5, column, live, META)
    A float32 factor for these whole columns, such as a second-level scale. It multiplies the float32 sums.
gemv(x, w0, ..., w5, tile, first, last, N, K, groups, META)
    One row's [BLOCK_N] sums over the steps from `first` to `last`, without tensor cores.
staged(x_rows, w0, ..., w5, tile, first, last, N, META)
    A few rows' [BLOCK_N, BLOCK_M] sums, for the releases of Triton before 3.5.
fragments(x_rows, w0, ..., w5, tile, first, last, N, K, META)
    The same, by a loop that feeds the tensor cores itself.
diagonal(x, w0, ..., w5, tile, N, K, META)
    One row's [BLOCK_N] sums over all of K, by such a loop.

The loop for one row of a decoding step takes three more functions, which words/preloaded.py describes.

Only `unpack` is required. A format gets none of the faster loops unless it asks for it.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats import INPUTS, Layout
from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..runtime.trial import Trial
from .tiles import DEQUANTIZE_TILE, GEMV_TILE, Tile, register_tiles, small_group_tiles, staged_tiles

HALVES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_LARGEST_ALIGNMENT = 128


class GluonWords(NamedTuple):
    """A word layout for the pipelined kernels. They see the codes as a matrix, and copy a block of it for each step.

    A tile holds its 128 columns in an order that suits the words, and a *place* is a position in that order.
    """

    dtype: torch.dtype  # of the matrix
    shape: Callable[[int, int], tuple[int, int]]  # of the codes of so many inputs and outputs
    k_axis: int
    is_swizzled: bool  # in shared memory
    read_pairs: Any  # (block, START, INPUTS, SIDE, META): the codes of one side, as [INPUTS / 8, 64, 4] pairs
    column_of: Any = None  # (place). Without these two, a place is a column
    in_column_order: Any = None  # (values): turns one side's [rows, places] into [rows, columns]


class GluonDecoding(NamedTuple):
    """For the pipelined kernels. `weight` is a tuple of the operands, and a `tile` is as in their tiles.py.

    With the codes, a stage brings some *side words* for each place and group: the int32 that hold its scale and so on.
    """

    words: GluonWords
    kinds: int  # of side word
    side_words: Any  # (weight, column, k, N, K, META): for each kind, the pointers for the run from input k on
    read_group: Any  # (words, tile, column in the tile, k, META): whatever `decode` needs, for [1, 64, 1] places
    decode: Any  # (pairs, that, START, META): pairs of weights, from the step's input START on


@triton.jit
def neighbouring_columns(tile: tl.tensor, N: tl.tensor, period: tl.tensor, META: tl.constexpr) -> tl.tensor:
    return tile * META.value.BLOCK_N + tl.arange(0, META.value.BLOCK_N)


class Tiling(ABC):
    """How the kernels go through one layout. A subclass is a format."""

    columns: ClassVar[Any] = neighbouring_columns
    gemv: ClassVar[Any] = None
    staged: ClassVar[Any] = None
    fragments: ClassVar[Any] = None
    diagonal: ClassVar[Any] = None
    column_scales: Any = None
    pipelined: GluonDecoding | None = None
    dequantize_tile = DEQUANTIZE_TILE

    is_k_major = False  # whether the codes of a stretch of inputs are one stretch of memory. Else they lie by outputs
    is_exact_in_float16 = False  # whether the values that `unpack` gives in float16 are not rounded
    most_plain_rows = 8  # beyond, the pipelined kernels are faster where they run
    most_plain_grouped_rows = 32  # the same for experts, and before Hopper for merged layers
    decoding_time = 0.0  # microseconds that a pipelined kernel's stretch of inputs takes beyond those of 4-bit integers
    narrow_adjacent = 4  # `Tile.adjacent` for up to 16 rows
    period = 1  # a number that the format's functions get at run time

    def __init__(self, layout: Layout, act_order: bool) -> None:
        self.layout, self.act_order = layout, act_order

    @property
    @abstractmethod
    def unpack(self) -> Any: ...

    @classmethod
    @abstractmethod
    def examples(cls) -> list[tuple[Layout, bool]]:
        """Layouts, with or without act-order: the common one first, then those that need the most shared memory."""

    def obstacle(self) -> str | None:
        return None

    def padded_layout(self) -> Layout:
        """The nearest layout whose sizes the kernels can read."""
        return self.layout

    def values_dtype(self, tile: Tile, dtype: torch.dtype) -> torch.dtype:
        """What `unpack` gives for an input of this dtype. bfloat16's mantissa may be too short."""
        return dtype

    def is_slow_to_unpack(self) -> bool:
        """Then the estimates in matmul/costs.py do not apply."""
        return False

    def can_be_grouped(self) -> bool:
        """Whether the grouped kernel reads it in place."""
        return self.layout.grouped_axis == INPUTS and self.padded_layout() == self.layout

    def can_be_pipelined(self, dtypes: tuple[torch.dtype, ...]) -> bool:
        """`dtypes` are those of the operands."""
        k, n = self.layout.shape
        return self.pipelined is not None and self.longest_run() >= 16 and k % 64 == 0 and n % 32 == 0

    def longest_run(self) -> int:
        """How many neighbouring inputs, up to 128, always share a group."""
        return 1 if self.act_order else math.gcd(self.layout.in_features, self.layout.group_size, 128)

    def span(self, block_k: int) -> int:
        """How many weights of a tile share a scale."""
        if self.act_order:
            return 1
        return block_k if self.layout.groups == 1 else math.gcd(self.layout.group_size, block_k)

    def side_span(self, block_k: int) -> int:
        """How many inputs of a pipelined kernel's step share their side words."""
        return self.span(block_k)

    def scales_sums(self, tile: Tile) -> bool:
        """With one scale for a column's step, and fewer sums than weights, it is the sums that are scaled."""
        return self.span(tile.block_k) == tile.block_k and 0 < tile.block_m <= 32

    def column_tiles(self, tile: Tile) -> int:
        return ceil_div(self.layout.out_features, tile.block_n)

    def column_stride(self, tile: Tile) -> int:
        """How far apart the columns of one thread lie."""
        return 1

    def constants(self) -> dict[str, Any]:
        """The fields of META that depend on the weight alone. A format may add its own, functions too."""
        layout = self.layout
        return {
            "FORMAT": layout.name,  # only for those who read a message
            "BITS": layout.bits,
            "GROUP_SIZE": 0 if self.act_order or layout.groups == 1 else layout.group_size,
            "ACT_ORDER": self.act_order,
            "N_ALIGN": math.gcd(layout.out_features, _LARGEST_ALIGNMENT),
            "K_ALIGN": math.gcd(layout.in_features, _LARGEST_ALIGNMENT),
        }

    def operand_constants(self, dtypes: tuple[torch.dtype, ...]) -> dict[str, Any]:
        """Those that depend on the operands' types."""
        return {}

    def sample(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, trial: Trial) -> Tensor | None:
        """Random contents of a declared tensor, for a self-check. None leaves an optional one out."""
        if dtype.is_floating_point:
            return ((trial.uniform(*shape) + 0.5) / (8 << self.layout.bits)).to(dtype)
        return trial.integers(math.prod(shape) * dtype.itemsize, below=256, dtype=torch.uint8).view(dtype).view(shape)

    def usable_tiles(self, gpu: GpuInfo, dtype: torch.dtype, width: int) -> tuple[Tile, ...]:
        """For a launch with `width` outputs. Without tensor cores, dequantizing beats a tile of several rows."""
        tiles = self.tiles(gpu) if dtype is not torch.float32 else ()
        return tiles if gpu.has_tensor_cores(dtype) else tuple(tile for tile in tiles if tile.loop == "gemv")

    def tiles(self, gpu: GpuInfo) -> tuple[Tile, ...]:
        """Every tile that a layer can need, narrowest first."""
        if gpu.unpacks_in_registers:
            return (*(self.gemv_tiles() if self.act_order else ()), *self.register_tiles(gpu))
        if self.staged is not None and self.layout.bits == 4 and self.longest_run() >= 32:
            return *self.gemv_tiles(), *staged_tiles(self.longest_run(), gpu)
        needed = 49 << 10 if self.is_slow_to_unpack() and gpu.capability >= (8, 0) else 17 << 10
        resident = gpu.resident(needed, most=4)
        # Triton 3.1 cannot prefetch a load whose address comes from another.
        return *self.gemv_tiles(), Tile(16, 128, 64, warps=4, stages=1 if self.act_order else 2, resident=resident)

    def preloaded_tiles(self, dtypes: tuple[torch.dtype, ...]) -> tuple[Tile, ...]:
        """For matmul/jit/preloaded.py, with the fewest warps first. `dtypes` are those of the operands."""
        return ()

    def preloaded_fields(self) -> dict[str, Any]:
        """What META holds for that loop."""
        return {}

    def gemv_tiles(self) -> tuple[Tile, ...]:
        return (GEMV_TILE,) if self.gemv is not None and self.longest_run() >= 32 else ()

    def register_tiles(self, gpu: GpuInfo) -> tuple[Tile, ...]:
        if self.span(DEQUANTIZE_TILE.block_k) < 16:
            return small_group_tiles(self.act_order, gpu)
        return register_tiles(self.layout.bits, self.longest_run(), self.narrow_adjacent, gpu)
