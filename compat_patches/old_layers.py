"""Brings the pickled state of a packed module from release 0.1.0 or 0.2.0 into today's shape.

Those held their tensors as the kernels read them, under the kernels' names. The tensors stay as they are, and are
wrapped so as to show the checkpoint's.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .formats.form import AS_STORED, Form
from .formats.storage import Storage
from .layers.held import Cell, Held
from .layers.stored_tensor import StoredTensor

_RENAMED = {"bias_is_zero": "skips_zero_bias", "_may_sort": "may_sort", "division": "shard"}
_GONE = ("layout", "records", "awaits_reordering", "_may_reorder", "_g_idx_type", "_load_count")


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    if "record_names" in state:
        return state
    layout, buffers = state["layout"], state["_buffers"]
    # A share of a tensor-parallel layer still has the whole one's storage.
    storage = state["storage"] if "storage" in state and "division" not in state else Storage(layout.original())
    if storage.layout != layout.original() or "records" not in state or state["records"] is not None:
        buffers = _as_stored(state, storage)
    new = {_RENAMED.get(name, name): value for name, value in state.items() if name not in _GONE}
    record_names = tuple(name for name in storage.records() if name in buffers)
    return {**new, "storage": storage, "record_names": record_names, "_buffers": buffers}


def _as_stored(state: dict[str, Any], storage: Storage) -> dict[str, Any]:
    layout, others, specs = state["layout"], dict(state["_buffers"]), storage.specs()
    held = {declared: others.pop(name) for declared, name in layout.tensor_names.items() if name in others}
    if (order := others.pop("input_order", None)) is not None:
        held["g_idx"] = _g_idx(order, layout.group_size).to(state.get("_g_idx_type", torch.int32))
    stored = {}
    for name, (declared, transform) in storage.parts().items():
        is_sorted = declared == "qweight" and order is not None
        form, tensor = Form(transform, layout if is_sorted else None), held.get(declared)
        if tensor is not None and form != AS_STORED:
            dtype = tensor.dtype if tensor.is_floating_point() else specs[name].dtypes[0]
            cell = Cell(Held.of(tensor, form, order if is_sorted else None))
            tensor = StoredTensor.over(cell, specs[name].shape, dtype)
        if name not in state["_parameters"]:
            stored[name] = tensor
    device = next(iter(held.values())).device if held else None
    return {**stored, **{name: record.to(device) for name, record in (state.get("records") or {}).items()}, **others}


def _g_idx(order: Tensor, group_size: int) -> Tensor:
    inputs, places = order.sort()
    if not order.is_meta and not torch.equal(inputs.long(), torch.arange(len(order), device=order.device)):
        raise ValueError(
            "This pickle's act-order layers cannot be read. If it was saved with _use_new_zipfile_serialization=False, "
            "open it with compat_patches 0.2.0 and save it without."
        )
    return places // group_size
