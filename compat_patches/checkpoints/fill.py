"""Gives packed layers their tensors.

A large MoE model has tens of thousands of them, each under a megabyte. Allocated one by one, they would leave an eighth
of the GPU's memory in gaps. So the experts of a block share a few large allocations, and are copied together.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.bit_fields import ceil_div
from ..layers.held import handed_over
from ..layers.snapshot import is_fingerprinted
from .build import PackedLayer

_SLAB_BYTES = 128 << 20
_ALIGNMENT = 256
_THREADS = 4  # one cannot read pages as fast as the GPU takes them

Mover = Callable[[Sequence[Tensor], torch.device], list[Tensor]]


class Place(NamedTuple):
    device: torch.device
    is_offloaded: bool  # accelerate will hold the tensors there, and lend them to the layer for each call


def fill(layers: Sequence[tuple[PackedLayer, Place]]) -> None:
    for (block, place), group in itertools.groupby(sorted(layers, key=_by_block), _block_and_place):
        move = copy_together if block and place.device.type == "cuda" else _move_each
        for run in _runs([layer for layer, _ in group], _SLAB_BYTES if block else 0):
            _fill_run(run, place, move)


def copy_together(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Contiguous copies in one allocation. Each has a storage of its own, so nothing takes them for tied weights."""
    sources = list(tensors)
    starts = [0, *itertools.accumulate(source.nbytes + -source.nbytes % _ALIGNMENT for source in sources)]
    slab = torch.empty(starts[-1], dtype=torch.uint8, device=device).untyped_storage()
    copies = [
        torch.empty(0, dtype=source.dtype, device=device).set_(slab[start : start + source.nbytes]).view(source.shape)
        for source, start in zip(sources, starts)
    ]
    if sources[0].is_cpu:
        size = ceil_div(len(sources), _THREADS)
        firsts = range(0, len(sources), size)
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(lambda first: _copy(copies[first : first + size], sources[first : first + size]), firsts))
    else:  # on the caller's stream, which may still be computing the sources
        _copy(copies, sources)
    return copies


@torch.inference_mode()  # a thread does not inherit the mode, and in it any tensor may be written to
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


def _move_each(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """On the CPU, a tensor stays a view of its file."""
    return [tensor.to(device).contiguous() for tensor in tensors]


def _fill_run(layers: list[PackedLayer], place: Place, move: Mover) -> None:
    slots = [(layer, name) for layer in layers for name in layer.tensors]
    # On a GPU, a write can be noticed only in a tensor that is an allocation of its own. See fingerprint.py.
    apart = [(layer, name) for layer, name in slots if is_fingerprinted(layer.module, name)]
    together = [(layer, name) for layer, name in slots if not is_fingerprinted(layer.module, name)]
    for own, mover in ((together, move), (apart, _move_each)):
        for (layer, name), tensor in zip(own, mover([layer.tensors[name] for layer, name in own], place.device)):
            layer.module._buffers[name] = handed_over(tensor)


def _by_block(placed: tuple[PackedLayer, Place]) -> str:
    return _block_and_place(placed)[0]


def _block_and_place(placed: tuple[PackedLayer, Place]) -> tuple[str, Place]:
    """The block is empty for a layer that is no expert's."""
    block, is_expert, _ = placed[0].path.rpartition(".experts.")
    return block if is_expert else "", placed[1]


def _runs(layers: list[PackedLayer], most_bytes: int) -> Iterator[list[PackedLayer]]:
    run: list[PackedLayer] = []
    size = 0
    for layer in layers:
        run.append(layer)
        size += sum(tensor.nbytes for tensor in layer.tensors.values())
        if size >= most_bytes:
            yield run
            run, size = [], 0
    if run:
        yield run
