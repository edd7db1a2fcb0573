"""What must hold of the values in a checkpoint's packed layers. Most of it is checked before any loader runs."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..formats.minifloats import E4M3, E8M0
from ..formats.storage import CODES
from .dialects import Scheme
from .dialects.row_formats import GLOBAL_SCALES, SCALES
from .files import Checkpoint

_ALL_ZEROS = "is all zeros"


def faults_in_values(checkpoint: Checkpoint, scheme: Scheme) -> Iterator[str]:
    """Reads the scales, the zero points and g_idx. The codes, which are the bulk of the file, are not read."""
    where = f" in {checkpoint.entry}" if checkpoint.entry else ""
    for layer, tensors in checkpoint.packed_layers.items():
        names = scheme.tensor_names
        found = {field: tensors.get(name) for field, name in names.items()}
        readable = {field: t for field, t in found.items() if t is not None and t.numel() and not t.is_meta}
        floats = {names.get("scales"), names.get("zeros"), *SCALES, *GLOBAL_SCALES}
        for name in sorted(tensors.keys() & floats):
            fault = _fault_in_floats(tensors[name])
            if fault and not (fault is _ALL_ZEROS and (name == names.get("zeros") or _is_blank(checkpoint, layer))):
                yield f"{layer}.{name}{where} {fault}"
        is_placeholder = "g_idx" in readable and "scales" in readable and not readable["g_idx"].any()
        if is_placeholder and scheme.has_act_order(layer) and 1 not in readable["scales"].shape:
            yield f"{layer}.{names['g_idx']}{where} is all zeros, but the settings say act-order (desc_act)"


def faults_in_codes(codes: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
    """By their layers' keys. Only FP8 has codes that stand for no number, and our kernels would read those as 480.

    It reads them all, so a load asks once they are on their device, and waits for each device only once.
    """
    by_device: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for layer, tensor in codes:
        if tensor.dtype is E4M3 and tensor.numel() and not tensor.is_meta:
            by_device[tensor.device][layer] = _holds_nan(tensor)
    for found in by_device.values():
        for layer in itertools.compress(found, torch.stack(list(found.values())).tolist()):
            yield f"{layer}.weight holds NaN"


def _holds_nan(e4m3: Tensor) -> Tensor:
    """NaN has all its bits set, but for a sign."""
    return (e4m3.view(torch.uint8).amax() == 0xFF) | (e4m3.view(torch.int8).amax() == 0x7F)


def _is_blank(checkpoint: Checkpoint, layer: str) -> bool:
    """A weight of zeros may have scales of 0 in FP8 or FP4, whose codes then are 0 too."""
    if CODES not in checkpoint.packed_layers[layer]:
        return False
    (codes,) = checkpoint.read([f"{layer}.{CODES}"]).values()
    return codes.is_meta or not codes.view(torch.uint8).any()


def _fault_in_floats(tensor: Tensor) -> str | None:
    if tensor.is_meta or not tensor.numel():
        return None
    if tensor.dtype is E4M3:
        return "holds NaN" if _holds_nan(tensor) else None if tensor.view(torch.uint8).amax() else _ALL_ZEROS
    if tensor.dtype in E8M0:
        return "holds NaN" if tensor.view(torch.uint8).amax() == 0xFF else None
    if not tensor.is_floating_point() or tensor.element_size() == 1:  # a wrong type is named with the shapes
        return None
    lowest, highest = float(tensor.amin()), float(tensor.amax())  # torch 2.1's `aminmax` takes no float16 on the CPU
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        return "holds NaN or infinity"
    return _ALL_ZEROS if lowest == highest == 0 else None
