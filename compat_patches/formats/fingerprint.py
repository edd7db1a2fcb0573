"""Notices every write into a small tensor on whose values a choice of kernel rests, such as `g_idx`.

torch's version counter misses a write through `.data`, by torch.distributed, or in inference mode. So on the CPU the
bytes are hashed each time. Reading them from a GPU would wait for it. There the memory is marked copy-on-write, with
no second owner: torch then copies nothing, but takes the mark off before it lets anything write, through any alias.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import is_copy_on_write, lazy_clone, without_function_modes

# In all tensors. While this stays the same, one that `is_marked` again still has the values that it had.
writes_found = {"count": 0}


def notes_on(tensor: Tensor) -> dict[Any, Any]:
    """What we know of a tensor's memory. It dies with that memory, and no copy or pickle takes it along."""
    return tensor.untyped_storage().__dict__


def fingerprint(tensor: Tensor) -> int | None:
    """A hash of the values, valid in this process. None for a tensor that has none, or that cannot be read now."""
    notes = tensor.untyped_storage().__dict__
    if notes.get("is_marked") and is_copy_on_write(tensor):
        return notes["fingerprint"]  # type: ignore[no-any-return]
    with without_function_modes():  # this is no part of the computation that a mode may be following
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return notes.get("fingerprint")
        return None if tensor.is_meta else _read(tensor, notes)


def _read(tensor: Tensor, notes: dict[Any, Any]) -> int | None:
    host = tensor.cpu().contiguous()
    if host.untyped_storage().device.type == "meta" or not host.data_ptr():  # a fake tensor, or a wrapper
        return None
    found = hash(ctypes.string_at(host.data_ptr(), host.nbytes))
    writes_found["count"] += notes.get("fingerprint", found) != found
    notes["fingerprint"] = found
    is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
    notes["is_marked"] = is_slow_to_read(tensor) and is_whole and _mark(tensor)
    return found


def is_marked(tensor: Tensor) -> bool:
    """Whether it has not been written since its fingerprint was taken, and the next write will show."""
    return bool(notes_on(tensor).get("is_marked") and is_copy_on_write(tensor))


def is_slow_to_read(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def is_allocated_by_torch(tensor: Tensor) -> bool:
    """False for the memory of a file, of numpy or of another process, which others may write without a tensor."""
    if is_copy_on_write is None:
        return tensor.untyped_storage().resizable()
    is_own = _mark(tensor)
    notes_on(tensor)["is_marked"] = False
    tensor.data_ptr()  # which takes the mark off again
    return is_own


def _mark(tensor: Tensor) -> bool:
    """torch refuses for memory that is not from its allocator."""
    try:
        lazy_clone(tensor)
    except (AttributeError, RuntimeError):
        return False
    return is_copy_on_write is not None
