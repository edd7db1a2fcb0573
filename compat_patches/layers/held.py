"""Where one of a checkpoint's tensors lives while a kernel wants it in another form, and how it changes form.

Every change of form is one assignment of a complete `Held`, so an interrupt at any point loses nothing.
"""

from __future__ import annotations

import itertools
import sys
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.fingerprint import is_allocated_by_torch, notes_on
from ..formats.form import AS_STORED, Form, key_of
from ..torch_internals import use_counts

lock = threading.RLock()  # threads may make their first calls of one model together
latest = {"change": "none"}  # of any cell's form, or of the cell that a tensor stands for
_stamps = itertools.count()


class Held(NamedTuple):
    tensor: Tensor
    form: Form
    order: Tensor | None  # of the inputs, if the form sorts them. Otherwise its memory is kept for the next sorting
    key: str  # of the form
    stamp: int  # no other `Held` has it

    @staticmethod
    def of(tensor: Tensor, form: Form = AS_STORED, order: Tensor | None = None) -> Held:
        return Held(tensor, form, order, key_of(form), next(_stamps))

    @property
    def is_sorted(self) -> bool:
        return self.order is not None and self.form.layout is not None

    def stored(self) -> Tensor:
        """The checkpoint's tensor. It is a copy, unless that is the form."""
        return self.form.invert(self.tensor, self.order)


class Cell:
    """Shared by a `StoredTensor` and all its views, as a storage is by ordinary tensors."""

    def __init__(self, held: Held) -> None:
        self.held = held

    def write(self, stored: Tensor) -> None:
        """In place, since a CUDA graph may read these addresses."""
        held = self.held
        tensor = held.form.apply(stored, held.order)
        # Only a transform can lose bits: HQQ's spare ones, or those of an int8 beyond the range of a zero point.
        may_lose_bits = held.form.transform is not None and not stored.is_floating_point()
        if may_lose_bits and not torch.equal(held.form.invert(tensor, held.order), stored):
            raise ValueError("These values set bits that the layer's format does not have. Nothing was written.")
        with torch.inference_mode():  # in which any tensor may be written to
            held.tensor.copy_(tensor)

    def lend(self) -> Tensor:
        """The checkpoint's tensor, as the one true copy. It stays so for as long as any alias of the result lives."""
        with lock, torch.inference_mode(False), torch.no_grad():
            if self.held.form != AS_STORED or not self.held.tensor.is_contiguous():
                self._switch(self.held.stored(), AS_STORED, self.held.order)
            return self.held.tensor.detach()

    def convert(self, form: Form, order: Tensor | None) -> bool:
        """False if the memory is on loan. The caller holds the lock."""
        if self.held.form == AS_STORED and not is_private(self.held, 0):
            return False
        self._switch(self._tensor_in(form, order), form, order)
        return True

    def _tensor_in(self, form: Form, order: Tensor | None) -> Tensor:
        held = self.held
        if held.form.transform != form.transform:
            return form.apply(held.stored(), order)
        return Form(None, form.layout).apply(Form(None, held.form.layout).invert(held.tensor, held.order), order)

    def _switch(self, tensor: Tensor, form: Form, order: Tensor | None) -> None:
        """Returns to the old memory if it can. A CUDA graph may read that, and experts share one allocation."""
        fits = tensor.nbytes == self.held.tensor.nbytes and self.held.tensor.is_contiguous()
        may_reuse = fits and is_private(self.held, 0) and not _is_a_files(self.held.tensor)
        note_change()
        old, self.held = self.held, Held.of(tensor.data, form, order)
        if may_reuse:
            if order is not None and old.order is not None and order is not old.order:
                notes_on(old.order).clear()
                order = old.order.copy_(order)
            self.held = Held.of(alias(old.tensor, tensor).copy_(tensor), form, order)


def note_change() -> None:
    latest["change"] = f"number {next(_stamps)}"


def alias(memory: Tensor, like: Tensor, offset: int = 0) -> Tensor:
    """A tensor with the dtype, shape and strides of `like`, `offset` of its elements into that memory."""
    start = memory.storage_offset() * memory.element_size() // like.element_size() + offset
    tensor = torch.empty(0, dtype=like.dtype, device=memory.device)
    return tensor.set_(memory.untyped_storage(), start, like.shape, like.stride())


def is_private(holder: Any, key: Any) -> bool:
    """Whether nothing but `holder[key]` leads to that tensor's memory, so that nobody could miss it if it moved."""
    if _references(holder, key) != _references([torch.empty(1, device="cpu")], 0):
        return False
    tensor = holder[key]
    return not (tensor.is_cpu and tensor.is_shared()) and (
        "loaded" in notes_on(tensor) or is_allocated_by_torch(tensor)
    )


def handed_over(tensor: Tensor) -> Tensor:
    """The same memory under a storage of its own, for a loader that will have no more use for it."""
    # On the CPU it is the very tensor that the loader has read.
    own = tensor.data
    if tensor.is_cpu:
        own = tensor.new_empty(0).set_(storage_slice(tensor), 0, tensor.shape)  # type: ignore[call-overload]
    notes_on(own)["loaded"] = True  # though it may be part of a file's map, or of a larger allocation
    return own


def storage_slice(tensor: Tensor) -> Any:
    """Of a contiguous tensor's bytes. It keeps the whole storage alive."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    return tensor.untyped_storage()[start : start + tensor.nbytes]


def _is_a_files(tensor: Tensor) -> bool:
    return tensor.is_cpu and not is_allocated_by_torch(tensor)


def _references(holder: Any, key: Any) -> tuple[int, ...]:
    """To the tensor and to its storage, from Python and from C++."""
    tensor = holder[key]
    storage = tensor.untyped_storage()
    return sys.getrefcount(tensor), sys.getrefcount(storage), *use_counts(tensor, storage)
