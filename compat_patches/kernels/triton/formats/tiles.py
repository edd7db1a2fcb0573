"""The shapes of tile in which the matmul kernel goes through a weight. Nothing is tuned at run time."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ...device import GpuInfo


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    adjacent: int = 1  # columns that one thread holds from the same words
    resident: int = 2  # programs that a multiprocessor needs to be busy
    regroups: bool = False  # whether k is reordered for the tensor cores' sake
    shortest: int = 1024  # inputs that a split needs to repay adding up the partial sums
    unpacking: int = 44  # what each block of rows pays to unpack the weight again, as a number of rows
    loop: Literal["mma", "gemv", "staged", "fragments", "diagonal", "preloaded"] = "mma"
    registers: int = 0  # for each thread, where the compiler would choose badly
    allows_pdl: bool = True


DEQUANTIZE_TILE = Tile(block_m=0, block_n=128, block_k=64, warps=4, stages=1)
# A thread takes a run of 32 inputs, and eight columns.
GEMV_TILE = Tile(1, 128, 256, warps=4, stages=1, resident=7, shortest=256, unpacking=23, loop="gemv")


def preloaded_tile(columns: int, inputs_each: int, warps: int) -> Tile:
    """`inputs_each` are those of a warp in a step. With 128 registers, a multiprocessor has room for 16 warps."""
    return Tile(1, columns, inputs_each * warps, warps, stages=1, resident=16 // warps, loop="preloaded", registers=128)


def staged_tiles(run: int, gpu: GpuInfo) -> tuple[Tile, ...]:
    """`run` is how many neighbouring inputs always share a group. Shared memory holds a step's weights and inputs."""

    def tile(block_m: int, most: int) -> Tile:
        resident = gpu.resident((128 + block_m) * run * 2, most)
        return Tile(block_m, 128, run, 4, 1, resident=resident, shortest=512, loop="staged")

    return tile(16, most=3), tile(32, most=2)


def small_group_tiles(act_order: bool, gpu: GpuInfo) -> tuple[Tile, ...]:
    """For groups of fewer than 16 inputs. The scales outweigh the codes, so a step is short."""
    resident = gpu.resident(41 << 10, most=4)
    return tuple(
        Tile(block_m, 64, 64, 2, 5 if act_order else 3, adjacent=4, resident=resident, shortest=shortest)
        for block_m, shortest in ((8, 512), (16, 1024), (32, 1024))
    )


def register_tiles(bits: int, run: int, narrow_adjacent: int, gpu: GpuInfo) -> tuple[Tile, ...]:
    """For a GPU and a release that unpack within registers."""
    lean = bits in (2, 4)  # the other widths take more unpacking, or more shared memory
    regroups = lean and gpu.triton <= (3, 7)  # Triton 3.9 has no need of it
    resident = 4 if bits < 4 else 2  # narrow codes take more arithmetic per byte
    eight = Tile(8, 128, 128, 2, 4, narrow_adjacent, resident, regroups, shortest=512)
    sixteen = eight._replace(block_m=16, resident=2) if lean else Tile(16, 128, 128, 4, 4, narrow_adjacent)
    narrow = [eight, sixteen]
    if bits == 4 and run == 64:  # a step within one group scales its sums, not its weights
        narrow = [tile._replace(block_k=64, stages=7) for tile in narrow]
    wide = [
        Tile(32, 128, 128, 4, 3, adjacent=4, shortest=512),
        Tile(64, 128, 128, 4, 3, adjacent=4),
        Tile(128, 128, 64, 4, 4, adjacent=4),
    ]
    return tuple(fitted for tile in (*narrow, *wide) if (fitted := _fitted(tile, bits, run, gpu)))


def _fitted(tile: Tile, bits: int, run: int, gpu: GpuInfo) -> Tile | None:
    """With fewer or shorter stages, so that `resident` programs fit into shared memory. A consumer card has 100 KB.

    None if that takes fewer than three stages, with which nothing would be loaded while the tensor cores work.
    """
    while _shared_bytes(tile, bits, run) > gpu.shared_bytes(tile.resident):
        if tile.stages == 3 and tile.block_k == 64:
            return None
        tile = tile._replace(block_k=64, stages=5) if tile.stages == 3 else tile._replace(stages=tile.stages - 1)
    return tile


def _shared_bytes(tile: Tile, bits: int, run: int) -> int:
    """Triton buffers all stages but one. Each has x, the codes, and scales and zeros with a word a thread at least."""
    groups = 2 * max(tile.warps * 128, max(tile.block_k // run, 1) * tile.block_n * 2)
    return (tile.stages - 1) * (tile.block_k * (tile.block_m * 2 + tile.block_n * bits // 8) + groups)
