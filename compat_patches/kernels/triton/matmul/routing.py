"""Sorts the slots of an MoE block by expert, into the matmul kernels' blocks of rows. See jit/grouped.py."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...device import GpuInfo
from ..runtime.compiled import CompiledKernel
from ..runtime.registry import register
from ..runtime.trial import Trial

_CHUNK = 1024


@triton.jit(do_not_specialize=["slots", "experts", "rows"])
def route_kernel(
    topk_ids: tl.tensor, routing: tl.tensor, slots: tl.tensor, experts: tl.tensor, rows: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """Fills `routing` with the slots sorted by expert, then (expert, first, count) for slots // rows + experts blocks.

    Each program takes one expert. It needs no other's result: it counts the slots of the experts before it.
    """
    expert, lane = tl.program_id(0), tl.arange(0, CHUNK)
    first = 0
    for start in range(0, slots, CHUNK):
        choice = tl.load(topk_ids + start + lane, mask=start + lane < slots, other=-1)
        first += tl.sum(((choice >= 0) & (choice < expert)).to(tl.int32))
    end = first
    for start in range(0, slots, CHUNK):
        mine = (tl.load(topk_ids + start + lane, mask=start + lane < slots, other=-1) == expert).to(tl.int32)
        tl.store(routing + end + tl.cumsum(mine, 0) - 1, start + lane, mask=mine != 0)
        end += tl.sum(mine)

    # One spare block for each expert pays for its last, partly filled one.
    blocks = routing + slots + 3 * (first // rows + expert)
    owned = tl.where(expert == experts - 1, slots, end) // rows - first // rows + 1
    for start in range(0, owned, CHUNK):
        block = start + lane
        tl.store(blocks + 3 * block, expert, mask=block < owned)
        tl.store(blocks + 3 * block + 1, first + block * rows, mask=block < owned)
        tl.store(blocks + 3 * block + 2, end - first - block * rows, mask=block < owned)


@triton.jit(do_not_specialize=["slots", "launched"])
def busy_blocks_kernel(
    routing: tl.tensor, busy: tl.tensor, slots: tl.tensor, launched: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """Fills `busy` with the number of blocks that have slots, and then those blocks. There is one program.

    The programs of a pipelined kernel take the blocks in turn, so empty ones would leave them uneven shares.
    """
    total = 0
    for start in range(0, launched, CHUNK):
        block = start + tl.arange(0, CHUNK)
        has_slots = (tl.load(routing + slots + 3 * block + 2, mask=block < launched, other=0) > 0).to(tl.int32)
        place = total + tl.cumsum(has_slots, 0) - 1
        for i in tl.static_range(3):
            number = tl.load(routing + slots + 3 * block + i, mask=has_slots != 0)
            tl.store(busy + 1 + 3 * place + i, number, mask=has_slots != 0)
        total += tl.sum(has_slots)
    tl.store(busy, total)


def route_variant() -> CompiledKernel:
    return CompiledKernel(route_kernel, (torch.int64, torch.int32), {"CHUNK": _CHUNK, "num_warps": 4})


def busy_blocks_variant() -> CompiledKernel:
    return CompiledKernel(busy_blocks_kernel, (torch.int32, torch.int32), {"CHUNK": _CHUNK, "num_warps": 4})


def sorted_routing(topk_ids: Tensor, experts: int, rows: int) -> Tensor:
    """The reference for `route_kernel`. What that leaves unwritten is -1."""
    chosen, order, blocks = topk_ids.tolist(), list[int](), list[int]()
    for expert in range(experts):
        first = len(order)
        order += [slot for slot, choice in enumerate(chosen) if choice == expert]
        owned = (len(chosen) if expert == experts - 1 else len(order)) // rows - first // rows + 1
        for top in range(first, first + owned * rows, rows):
            blocks += [expert, top, len(order) - top]
    return torch.tensor(order + [-1] * (len(chosen) - len(order)) + blocks, dtype=torch.int32)


def busy_blocks(routing: Tensor, slots: int) -> Tensor:
    """The reference for `busy_blocks_kernel`."""
    blocks = routing[slots:].view(-1, 3)
    busy = blocks[blocks[:, 2] > 0]
    return torch.cat([routing.new_tensor([len(busy)]), busy.flatten()])


def _route_examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    yield route_variant()


@register(route_kernel, _route_examples)
def _check_route(trial: Trial) -> None:
    for slots, experts, rows in ((2 * _CHUNK + 99, 2, 1), (70, 5, 8)):
        topk_ids = trial.integers(slots, below=experts + 2, dtype=torch.int64) - 1  # some name no expert
        want = sorted_routing(topk_ids, experts, rows)
        routing = trial.output(len(want), dtype=torch.int32)
        trial.launch((experts, 1, 1), (topk_ids, routing), (slots, experts, rows))
        trial.expect(routing, want)


def _busy_blocks_examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    yield busy_blocks_variant()


@register(busy_blocks_kernel, _busy_blocks_examples)
def _check_busy_blocks(trial: Trial) -> None:
    slots, launched = 7, _CHUNK + 99
    routing = trial.integers(slots + 3 * launched, below=5) - 2
    want = busy_blocks(routing, slots)
    busy = trial.output(len(want), dtype=torch.int32)
    trial.launch((1, 1, 1), (routing, busy), (slots, launched))
    trial.expect(busy, want)
