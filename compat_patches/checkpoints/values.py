"""What must hold of the values in a checkpoint's packed layers. It needs no model, so it comes before any loader."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .dialects import Scheme
from .files import Checkpoint


def faults_in_values(checkpoint: Checkpoint, scheme: Scheme) -> Iterator[str]:
    """Reads the scales, the zero points and g_idx. Any bits are valid as codes, so the bulk of the file is not read."""
    where = f" in {checkpoint.entry}" if checkpoint.entry else ""
    for layer, tensors in checkpoint.packed_layers.items():
        names = scheme.tensor_names
        found = {field: tensors.get(name) for field, name in names.items()}
        readable = {field: t for field, t in found.items() if t is not None and t.numel() and not t.is_meta}
        for field in ("scales", "zeros"):
            if field in readable and (fault := _fault_in_floats(readable[field], may_be_zero=field == "zeros")):
                yield f"{layer}.{names[field]}{where} {fault}"
        is_placeholder = "g_idx" in readable and "scales" in readable and not readable["g_idx"].any()
        if is_placeholder and scheme.has_act_order(layer) and 1 not in readable["scales"].shape:
            yield f"{layer}.{names['g_idx']}{where} is all zeros, but the settings say act-order (desc_act)"


def _fault_in_floats(tensor: Tensor, may_be_zero: bool) -> str | None:
    if not tensor.is_floating_point() or tensor.element_size() == 1:  # a wrong type is named with the shapes
        return None
    lowest, highest = map(float, torch.aminmax(tensor))
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        return "holds NaN or infinity"
    return "is all zeros" if lowest == highest == 0 and not may_be_zero else None
