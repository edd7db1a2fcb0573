"""The pipelined kernels' tiles on each architecture, and the ways to divide them among the programs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...device import GpuInfo

COLUMNS = 128  # of a tile
STRETCH = 128  # inputs, the fewest that a program takes of a tile
# How many programs may add up one tile together. They wait for each other, so all must be running at once. The smallest
# share of a GPU that CUDA gives a stream has room for eight: 8 multiprocessors on Hopper, else 4 with two each.
_REDUCE_GROUPS = range(3, 9)


class PipelinedTile(NamedTuple):
    block_m: int
    block_k: int


class Architecture(NamedTuple):
    tiles: tuple[PipelinedTile, ...]
    resident: int  # programs on a multiprocessor
    ring_bytes: int  # a program's shared memory, less what a finished tile passes through
    options: dict[str, Any]  # for the compiler


HOPPER = Architecture(
    tiles=(*(PipelinedTile(block_m, 128) for block_m in (16, 32, 64, 128)), PipelinedTile(256, 64)),
    resident=1,
    ring_bytes=218 << 10,
    # The 384 threads start with equal shares of the registers. The producer's then give most of theirs away.
    options={"maxnreg": 168, "launch_pdl": True},
)
AMPERE = Architecture(
    tiles=tuple(PipelinedTile(block_m, 64) for block_m in (16, 32, 64)),
    resident=2,
    ring_bytes=44 << 10,  # two programs fit into a consumer card's 100 KB
    options={},
)


class Schedule(NamedTuple):
    """jit/pipelined explains the last three, in schedule.py and epilogue.py."""

    tile: PipelinedTile
    programs: int
    data_parallel_tiles: int
    stream_k_programs: int = 1
    reduce_group: int = 0

    @property
    def scratch_floats(self) -> int:
        """The flags, then a tile of partial sums for each program that may pass some on."""
        partial_sums = self.stream_k_programs * self.tile.block_m * COLUMNS
        return self.programs * 32 + partial_sums if self.stream_k_programs > 1 else 0


def architecture_of(gpu: GpuInfo) -> Architecture:
    return HOPPER if gpu.capability[0] == 9 else AMPERE


def count_slots(gpu: GpuInfo) -> int:
    """How many programs run at once."""
    return gpu.multiprocessors * architecture_of(gpu).resident


def schedules(shape: tuple[int, int], tile: PipelinedTile, tiles: int, gpu: GpuInfo) -> Iterator[Schedule]:
    """Whole tiles only; or those of the last, partial wave shared by a few programs each, or among all."""
    (k, n), slots = shape, count_slots(gpu)
    yield Schedule(tile, min(tiles, slots), tiles)
    rest, most_each = tiles % slots, min(k // STRETCH, _REDUCE_GROUPS[-1])
    for sharing in dict.fromkeys((*(rest * each for each in (2, 3, 4, 6, 8)), slots)):
        if rest < sharing <= min(slots, rest * most_each):
            group = sharing // rest if sharing % rest == 0 and sharing // rest in _REDUCE_GROUPS else 0
            schedule = Schedule(tile, slots if tiles > rest else sharing, tiles - rest, sharing, group)
            if schedule.scratch_floats * 4 < k * n * 2:  # the dense weight's size
                yield schedule
