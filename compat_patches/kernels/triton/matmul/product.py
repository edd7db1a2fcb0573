"""The variants of the kernels that multiply by one kind of weight, and the arguments of their launches."""

from __future__ import annotations

import enum
import math
from dataclasses import replace
from typing import Any, NamedTuple, Union

import torch
import triton.language as tl

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ...interface import WeightSpec
from ..formats import tiling_of
from ..formats.tiles import Tile
from ..formats.tiling import HALVES
from ..runtime.compiled import CompiledKernel, Grid
from ..runtime.meta import Meta
from ..runtime.options import launch_options
from .jit.dequantize import dequantize_kernel
from .jit.grouped import grouped_kernel
from .jit.matmul import matmul_kernel
from .jit.preloaded import preloaded_sums
from .operands import kernel_dtypes, scalar_operands
from .schedules import COLUMNS, PipelinedTile, Schedule, architecture_of

AnyTile = Union[Tile, PipelinedTile]
_WORDS = {torch.int16: tl.int16, torch.int32: tl.int32}
_MOST_COLUMN_TILES = 65535  # CUDA's limit on the second axis of a grid
_MOST_GATHERED_ROWS = 128  # the producer's registers hold no more pointers to rows


class Weights(enum.Enum):
    """How a kernel finds its weights."""

    ONE = enum.auto()  # by its arguments
    TABLE = enum.auto()  # up to three side by side, through a `WeightTable`
    EXPERTS = enum.auto()  # the same, with one such set for each expert
    SOME_EXPERTS = enum.auto()  # the same, but the table has gaps


class Launch(NamedTuple):
    tile: AnyTile
    grid: Grid
    numbers: tuple[int, ...]
    scratch_floats: int = 0


class Product:
    """Needs no GPU. `parts` are the weights that one launch multiplies by, which differ in width at most."""

    def __init__(self, parts: tuple[WeightSpec, ...], dtype: torch.dtype, weights: Weights, gpu: GpuInfo) -> None:
        self.parts, self.dtype, self.weights, self.gpu = parts, dtype, weights, gpu
        spec, self._widths = parts[0], [part.layout.out_features for part in parts]
        self.shape = (spec.layout.in_features, sum(self._widths))
        self.is_moe = weights in (Weights.EXPERTS, Weights.SOME_EXPERTS)
        # Its alignment holds for every part.
        self.tiling = tiling_of(replace(spec.layout, out_features=math.gcd(*self._widths)), spec.act_order)
        self._tilings = [tiling_of(part.layout, spec.act_order) for part in parts]
        is_grouped = self.is_moe or (weights is Weights.TABLE and gpu.capability[0] != 9)
        self.most_plain_rows = self.tiling.most_plain_grouped_rows if is_grouped else self.tiling.most_plain_rows

    def tiles(self) -> tuple[Tile, ...]:
        """Narrowest first."""
        tiles = self.tiling.usable_tiles(self.gpu, self.dtype, self.shape[1])
        tiles = tuple(tile for tile in tiles if self._column_tiles(tile) <= _MOST_COLUMN_TILES)
        if self.tiling.act_order and self.weights is not Weights.ONE:  # that loop is tuned for one large weight
            return tuple(tile for tile in tiles if tile.loop != "gemv")
        return tiles

    def preloaded_tiles(self) -> tuple[Tile, ...]:
        """For one row, while the weights are fixed."""
        is_taken = self.gpu.has_preloaded_loop and self.dtype in HALVES
        tiles = self.tiling.preloaded_tiles(self.parts[0].dtypes) if is_taken else ()
        return tuple(tile for tile in tiles if self._column_tiles(tile) <= _MOST_COLUMN_TILES)

    def pipelined_tiles(self) -> tuple[PipelinedTile, ...]:
        """Narrowest first. They serve beyond `most_plain_rows`."""
        is_taken = self.gpu.has_pipelined_kernel and self.dtype in HALVES and self.weights is not Weights.SOME_EXPERTS
        if not is_taken or not self.tiling.can_be_pipelined(self.parts[0].dtypes):
            return ()
        most = _MOST_GATHERED_ROWS if self.is_moe else math.inf
        tiles = [tile for tile in architecture_of(self.gpu).tiles if self.most_plain_rows < tile.block_m <= most]
        tiles = [tile._replace(block_k=math.gcd(tile.block_k, self.shape[0])) for tile in tiles]
        return tuple(tile for tile in tiles if self._stages(tile) >= 3)

    def count_tiles(self, tile: AnyTile, rows: int) -> int:
        return ceil_div(rows, tile.block_m) * self._column_tiles(tile)

    def variant(self, tile: AnyTile) -> CompiledKernel:
        """Layers that agree on its constants share the compiled code."""
        operands, subject = kernel_dtypes(self.parts[0]), (self, tile)
        if tile is self.tiling.dequantize_tile:
            constexprs = self._constexprs(self.tiling.dequantize_tile, self.gpu.has_pdl, DTYPE=tl.float16)
            return CompiledKernel(dequantize_kernel, (self.dtype, *operands[:-1]), constexprs, subject)
        dtypes = (self.dtype, self.dtype, torch.float32, *operands)
        if isinstance(tile, PipelinedTile):
            return self._pipelined_variant(tile, (*dtypes, torch.int32, torch.int32) if self.is_moe else dtypes)
        constexprs = self._constexprs(
            tile,
            self.gpu.has_pdl and tile.block_m <= 32 and tile.allows_pdl,
            LOOP=tile.loop,
            DTYPE=HALVES[self.tiling.values_dtype(tile, self.dtype)],
            NUM_WARPS=tile.warps,
            NUM_STAGES=tile.stages,
            ADJACENT=tile.adjacent,
            REGROUP=tile.regroups,
            USE_WGMMA=self.gpu.capability[0] == 9 and tile.warps >= 4,
            IS_TURING=self.gpu.capability == (7, 5),
            HAS_GAPS=self.weights is Weights.SOME_EXPERTS,
            MOE=self.is_moe,
        )
        if self.weights is Weights.ONE:
            return CompiledKernel(matmul_kernel, dtypes, constexprs, subject)
        return CompiledKernel(grouped_kernel, (*dtypes, torch.int64, torch.int32), constexprs, subject)

    def dequantize_launch(self) -> Launch:
        (k, n), tile = self.shape, self.tiling.dequantize_tile
        grid = (self._column_tiles(tile), ceil_div(k, tile.block_k), 1)
        return Launch(tile, grid, (n, k, self.parts[0].layout.groups, self.tiling.period))

    def tiled_launch(self, tile: Tile, rows: int, splits: int) -> Launch:
        """For any weights but experts."""
        blocks = ceil_div(rows, tile.block_m)
        return self.routed_launch(tile, blocks, rows, splits, experts=1, slots_per_row=1, is_sorted=False)

    def routed_launch(
        self,
        tile: Tile,
        blocks: int,
        rows: int,
        splits: int,
        experts: int,
        slots_per_row: int,
        is_sorted: bool,
        follows_router: bool = True,
    ) -> Launch:
        spec, (k, n), columns = self.parts[0], self.shape, self._column_tiles(tile)
        if self.weights is Weights.ONE:
            sizes: tuple[int, ...] = (n, k, spec.layout.groups, self.tiling.period)
        else:
            routing = (experts, slots_per_row, int(is_sorted), int(follows_router))
            sizes = (*self._three_widths(), k, spec.layout.groups, *routing)
        # The counters, then the partial sums, as `store_sums` lays them out.
        floats = ceil_div(blocks * columns, 16) * 32 + splits * rows * columns * tile.block_n if splits > 1 else 0
        return Launch(tile, (blocks, columns, splits), (rows, splits, int(spec.has_bias), *sizes), floats)

    def pipelined_launch(self, schedule: Schedule, rows: int, experts: int = 1, slots_per_row: int = 1) -> Launch:
        no_routing = () if self.is_moe else (0, 0)
        sizes = (rows, int(self.parts[0].has_bias), *self._three_widths(), self.shape[0], experts, slots_per_row)
        division = (schedule.data_parallel_tiles, schedule.stream_k_programs, schedule.reduce_group)
        return Launch(
            schedule.tile, (schedule.programs, 1, 1), (*no_routing, *sizes, *division), schedule.scratch_floats
        )

    def _three_widths(self) -> list[int]:
        return [*self._widths, 0, 0][:3]

    def _column_tiles(self, tile: AnyTile) -> int:
        if isinstance(tile, PipelinedTile):
            return sum(ceil_div(width, COLUMNS) for width in self._widths)
        return sum(tiling.column_tiles(tile) for tiling in self._tilings)

    def _fields(self, block_k: int) -> dict[str, Any]:
        """Those that every kernel has."""
        spec, tiling = self.parts[0], self.tiling
        return {
            **tiling.operand_constants(spec.dtypes),
            "BLOCK_K": block_k,
            "SPAN": tiling.span(block_k),
            "OPERANDS": len(spec.dtypes) - 1,
            "SCALARS": sum(1 << index for index in scalar_operands(spec.layout)),
            "SCALES_COLUMNS": tiling.column_scales is not None,
            **({"column_scales": tiling.column_scales} if tiling.column_scales else {}),
        }

    def _constexprs(self, tile: Tile, use_pdl: bool, **own: Any) -> dict[str, Any]:
        tiling, constants = self.tiling, self.tiling.constants()
        options, loop = launch_options(tile.warps, use_pdl, tile.stages), "unpack" if tile.loop == "mma" else tile.loop
        if loop == "preloaded":  # the kernel does not call it by name, since older releases of Triton could not read it
            functions = {loop: preloaded_sums, **tiling.preloaded_fields()}
        else:
            functions = {loop: getattr(tiling, loop)}
        fields = {
            **functions,
            "columns": tiling.columns,
            **constants,
            **self._fields(tile.block_k),
            "BLOCK_M": tile.block_m,
            "BLOCK_N": tile.block_n,
            "WHOLE_N": constants["N_ALIGN"] >= tile.block_n,
            "WHOLE_K": constants["K_ALIGN"] >= tile.block_k,
            "K_MAJOR": tiling.is_k_major,
            "SCALES_SUMS": tiling.scales_sums(tile),
            "THREADS": tile.warps * 32 if tile.adjacent > 1 else 0,
            "STRIDE": tiling.column_stride(tile),
            "USE_PDL": options.pop("USE_PDL"),
        }
        return {"META": Meta(**fields, **own), **options, **({"maxnreg": tile.registers} if tile.registers else {})}

    def _stages(self, tile: PipelinedTile) -> int:
        """As many as the ring has room for. With fewer than three, nothing would be loaded during a product."""
        assert self.tiling.pipelined is not None
        side_words = tile.block_k // self.tiling.side_span(tile.block_k) * self.tiling.pipelined.kinds * COLUMNS
        stage_bytes = tile.block_k * (tile.block_m * 2 + COLUMNS * self.tiling.layout.bits // 8) + side_words * 4
        return min(8, architecture_of(self.gpu).ring_bytes // stage_bytes)

    def _pipelined_variant(self, tile: PipelinedTile, dtypes: tuple[torch.dtype, ...]) -> CompiledKernel:
        decoding, architecture = self.tiling.pipelined, architecture_of(self.gpu)
        assert decoding is not None
        words, fields = decoding.words, {**self.tiling.constants(), **self._fields(tile.block_k)}
        del fields["N_ALIGN"], fields["K_ALIGN"]  # these kernels read any sizes that they take alike
        (rows, columns), size = words.shape(tile.block_k, COLUMNS), words.dtype.itemsize
        meta = Meta(
            **{**fields, "SPAN": self.tiling.side_span(tile.block_k)},
            BLOCK_M=tile.block_m,
            NUM_STAGES=self._stages(tile),
            DTYPE=HALVES[self.dtype],
            TABLE=self.weights is not Weights.ONE,
            MOE=self.is_moe,
            CODE_DTYPE=_WORDS[words.dtype],
            CODE_BITS=8 * size,
            CODE_ROWS=rows,
            CODE_COLUMNS=columns,
            CODE_SWIZZLE=min(columns * size, 128) if words.is_swizzled else 0,
            K_AXIS=words.k_axis,
            REORDERS_COLUMNS=words.column_of is not None,
            SIDE_WORDS=decoding.kinds,
            **{
                name: each for part in (words, decoding) for name, each in part._asdict().items() if hasattr(each, "fn")
            },
        )
        constexprs = {"META": meta, "num_warps": 4, **architecture.options}
        if self.gpu.capability[0] == 9:  # these are imported late, since older releases of Triton have no Gluon
            from .jit.pipelined.tensor_maps import hopper_variant

            return hopper_variant(words, dtypes, constexprs, (self, tile))
        from .jit.pipelined.ampere_kernel import ampere_kernel

        return CompiledKernel(ampere_kernel, dtypes, constexprs, (self, tile))
