"""Reads a layer's buffers as a packed weight, and brings them into the form that the kernels read fastest.

The buffers are the only state. Whatever is put there is read as the checkpoint's tensor of that name. Its memory is
taken over only while nobody else can reach it, so no reference that a caller holds ever goes stale.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.messages import note
from ..engine.settings import active
from ..formats import CPU_LAYOUTS, AffineLayout, Layout, PackedWeight, SortedGptqLayout, TensorSpec
from ..formats.affine import read_again
from ..formats.cpu_layouts import CpuLayout
from ..formats.form import Form, Transform, key_of
from ..formats.sorted_gptq import sorting_order, still_sorts
from ..formats.storage import Storage
from ..kernels import WeightSpec
from ..kernels.forms import faster_layout, waits_for_a_call
from .held import Cell, Held, is_private, latest, lock
from .stored_tensor import StoredTensor
from .tracing import is_capturing, is_compiling

Buffers = dict[str, Any]

# These releases' torch.compile checks nothing in a buffer for as long as the module holds the same object.
_GUARDS_SKIP_BUFFERS = torch.__version__ < "2.7"


class Wishes(NamedTuple):
    """What decides the fastest form, besides the weight."""

    dtype: torch.dtype  # the model's
    may_sort: bool
    is_called: bool


class _Part(NamedTuple):
    name: str  # the checkpoint's
    declared: str  # the layout's
    transform: Transform | None
    spec: TensorSpec
    layouts: dict[str, Layout]  # the weight's, for each form in which a kernel can read this tensor


class Holder:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.parts = storage, _parts_of(storage)
        self.implied: dict[str, Tensor] = {}  # see `Storage.implied`

    def read(self, buffers: Buffers, bias: Tensor | None) -> tuple[PackedWeight, bool]:
        """The weight, and whether it is the layer's own memory. If not, it was transformed for this one use."""
        layout, is_own = self.storage.layout, True
        tensors: dict[str, Tensor] = {}
        sorted_by: dict[str, Any] = {}
        if _GUARDS_SKIP_BUFFERS and is_compiling():
            assert latest["change"] != ""  # which has it trace again after any change of form
        for name, declared, transform, _, layouts in self.parts:
            tensor = buffers.get(name)
            if tensor is None:
                continue
            if type(tensor) is StoredTensor and tensor.form_key in layouts:
                if not tensors:  # the codes
                    layout = layouts[tensor.form_key]
                    sorted_by = {"input_order": tensor.order} if tensor.is_sorted else {}
                tensor = tensor.held
            elif transform is not None or type(tensor) is StoredTensor:
                tensor, is_own = self._transformed(name, transform, tensor), False
            tensors[declared] = tensor
        implied = self.follow(next(iter(tensors.values())).device)
        return PackedWeight(layout, {**tensors, **implied, **sorted_by}, bias), is_own

    def follow(self, device: torch.device) -> dict[str, Tensor]:
        """The implied tensors on this device."""
        if self.implied and next(iter(self.implied.values())).device == device:
            return self.implied
        implied = self.storage.implied(device)
        if not is_compiling():
            self.implied.update(implied)
        return implied

    def _transformed(self, name: str, transform: Transform | None, tensor: Tensor) -> Tensor:
        if type(tensor) is StoredTensor:
            tensor = tensor.clone() if is_compiling() else tensor.values_now()
        if not is_compiling():
            self._check(name, tensor)
        return tensor if transform is None else transform.apply(tensor)

    def _check(self, name: str, tensor: Tensor) -> None:
        next(part.spec for part in self.parts if part.name == name).check(name, tensor, self.storage)

    def settle(self, buffers: Buffers, wishes: Wishes | None) -> bool:
        """Returns whether the form is final. Without `wishes`, the codes stay in their layout's own order."""
        present = [buffers[part.name] for part in self.parts if buffers.get(part.name) is not None]
        if self.parts[0].name not in buffers or any(
            type(t) not in (Tensor, StoredTensor) or t.is_meta for t in present
        ):
            return True
        if is_capturing(present[0]):
            return False
        del present
        with lock, torch.inference_mode(False), torch.no_grad():
            try:
                done = [self._transform(buffers, part) for part in self.parts if buffers.get(part.name) is not None]
                if all(done):
                    return wishes is None or self._reorder(buffers, wishes)
            except (ValueError, TypeError):  # tensors that do not fit, which the layer's next use names
                return True
        return _on_loan()

    def _transform(self, buffers: Buffers, part: _Part) -> bool:
        is_wrapped = type(buffers[part.name]) is StoredTensor
        if buffers[part.name].form_key in part.layouts if is_wrapped else part.transform is None:
            return True
        self._check(part.name, buffers[part.name])
        cell = _cell_of(buffers, part.name)
        return cell is not None and cell.convert(Form(part.transform), cell.held.order)

    def _reorder(self, buffers: Buffers, wishes: Wishes) -> bool:
        part = self.parts[0]
        if not (wishes.may_sort or buffers[part.name].is_cpu or getattr(buffers[part.name], "is_sorted", False)):
            return True  # an expert on a GPU, of which there may be tens of thousands
        spec, layout, order, is_so_already = self._fastest(buffers, wishes)
        if is_so_already:
            return True
        cell = _cell_of(buffers, part.name)  # now, so that the first call changes no buffer's type or identity
        if waits_for_a_call(spec, active.kernels) and not wishes.is_called:
            return False
        return (cell is not None and cell.convert(Form(part.transform, layout), order)) or _on_loan()

    def _fastest(self, buffers: Buffers, wishes: Wishes) -> tuple[WeightSpec, Any, Tensor | None, bool]:
        """The weight's spec, its fastest layout with the order of its inputs, and whether it has both."""
        weight, original = self.read(buffers, None)[0], self.storage.layout
        spec, order, g_idx = WeightSpec.of(weight)._replace(layout=original), None, weight.tensors.get("g_idx")
        if weight.input_order is not None and isinstance(original, AffineLayout):
            if still_sorts(weight.input_order, g_idx, original):
                spec, order = spec._replace(act_order=True), weight.input_order
            elif g_idx is not None:
                spec = spec._replace(act_order=original.is_act_order({"g_idx": g_idx}))
        layout = faster_layout(spec, wishes.dtype, active.kernels, wishes.may_sort)
        if layout is not None and spec.act_order and order is None and g_idx is not None:
            read_again(g_idx)
            if (order := sorting_order(layout, g_idx)) is None:
                layout = None
        order = None if layout is None else order
        return spec, layout, order, (layout or original) == weight.layout and order is weight.input_order


def _cell_of(buffers: Buffers, name: str) -> Cell | None:
    """Wraps an ordinary tensor, if it is the layer's alone."""
    if type(buffers[name]) is Tensor:
        if buffers[name].requires_grad or not is_private(buffers, name):
            return None
        tensor = buffers[name]
        buffers[name] = StoredTensor.over(Cell(Held.of(tensor.data)), tensor.shape, tensor.dtype)
    return buffers[name].whole  # type: ignore[no-any-return]


def _on_loan() -> bool:
    note("kernels", "a packed layer runs on a slower kernel for as long as other code refers to its tensors' memory")
    return False


@functools.cache
def _parts_of(storage: Storage) -> tuple[_Part, ...]:
    layout, parts = storage.layout, []
    kinds: list[type[CpuLayout | SortedGptqLayout]] = [SortedGptqLayout, *CPU_LAYOUTS.values()]
    reordered = [kind(*layout.arguments()) for kind in kinds if kind.reorders is type(layout)]
    for place, (name, (declared, transform)) in enumerate(storage.parts().items()):
        layouts = {key_of(Form(transform, each)): each or layout for each in [None, *(() if place else reordered)]}
        parts.append(_Part(name, declared, transform, storage.specs()[name], layouts))
    return tuple(parts)
