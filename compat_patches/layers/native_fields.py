"""Reads fields of the C structures behind dictionaries, modules, tensors and storages, all in one gather.

Asking each of a model's 70,000 expert tensors for its address takes Python 30 ms, nearly all of it cache misses that
follow one another. A gather overlaps them. No layout is assumed: each kind of change is made to a sample, and the
words that it alters are the ones to watch. Where one alters none, `can_read` is false. Nothing is ever written.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..torch_internals import address_of_impl, is_copy_on_write, lazy_clone, without_function_modes

_WORD = ctypes.sizeof(ctypes.c_size_t)
# The words that are searched. The first has a Python object's reference count, and the second that of one of torch's.
_OF_AN_OBJECT, _OF_A_DICT, _OF_A_TENSOR, _OF_A_STORAGE = range(1, 2), range(2, 4), range(2, 22), range(2, 6)


class _Places(NamedTuple):
    """In words, from the start of each kind of structure."""

    kind: list[int]  # an object's class
    version: list[int]  # which CPython gives a dictionary at each change, up to 3.13
    view: list[int]  # a tensor's storage and offset
    memory: list[int]  # a storage's address, and its owner, which a copy-on-write mark replaces


def can_read() -> bool:
    return _places() is not None


class NativeFields:
    """It holds none of the objects. The caller must know that all are alive, also the storages, before each `read`."""

    def __init__(self, objects: Iterable[object], dictionaries: Iterable[object], tensors: list[Tensor]) -> None:
        places = _places()
        assert places is not None
        storages = map(Tensor.untyped_storage, tensors)
        starts = map(id, objects), map(id, dictionaries), map(address_of_impl, tensors), map(address_of_impl, storages)
        words = [np.fromiter(own, np.intp)[:, None] // _WORD + offsets for own, offsets in zip(starts, places)]
        self._words = np.sort(np.concatenate(words, axis=None))
        self._memory = _memory_up_to(int(self._words[-1]))
        self._words -= 1

    def read(self) -> bytes:
        """Another value after any change to a class, to a dictionary, or to where a tensor's memory is."""
        return bytes(self._memory.take(self._words))


def _memory_up_to(word: int) -> Any:
    """The address space as an array, from its second word: a buffer cannot start at zero."""
    return np.frombuffer(memoryview((ctypes.c_size_t * (1 << word.bit_length())).from_address(_WORD)), np.uintp)


@functools.cache
def _places() -> _Places | None:
    if sys.implementation.name != "cpython" or is_copy_on_write is None:
        return None
    with without_function_modes(), torch.inference_mode(False):
        module, table, (tensor, other) = nn.Module(), {"": 0}, (torch.zeros(64, device="cpu") for _ in range(2))
        view, storage = tensor[:8], tensor.untyped_storage()
        show = functools.partial(setattr, view, "data")
        changes = (
            (id(module), _OF_AN_OBJECT, [lambda: setattr(module, "__class__", nn.Identity)]),
            (id(table), _OF_A_DICT, [lambda: table.update({"": 1})]),
            (address_of_impl(view), _OF_A_TENSOR, [lambda: show(other[:8]), lambda: show(other[8:16])]),
            (address_of_impl(storage), _OF_A_STORAGE, [lambda: storage.resize_(4096), lambda: lazy_clone(tensor)]),
        )
        found = [[_altered_by(change, start, words) for change in own] for start, words, own in changes]
    return _Places(*(sorted(set().union(*own)) for own in found)) if all(map(all, found)) else None


def _altered_by(change: Callable[[], object], start: int, words: range) -> set[int]:
    structure = (ctypes.c_size_t * words.stop).from_address(start)
    before = list(structure)
    change()
    return {word for word in words if structure[word] != before[word]}
