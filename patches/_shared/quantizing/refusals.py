"""The checks that both libraries lack, before the long work and before saving."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn


def require_packable(name: str, inputs: int, outputs: int, group_size: int, multiple: int = 32) -> None:
    if inputs % group_size:
        sizes = [size for size in (128, 64, 32) if inputs % size == 0]
        advice = f" {sizes[0]} does." if sizes else ""
        raise ValueError(f"The group size {group_size} does not divide the {inputs} inputs of {name}.{advice}")
    if outputs % multiple:
        raise ValueError(f"Cannot quantize {name}: its {outputs} outputs are not a multiple of {multiple}.")


def require_finite(model: nn.Module, action: str, prefix: str = "") -> None:
    for name, tensor in model.state_dict(prefix=prefix).items():
        if tensor.is_floating_point() and not tensor.is_meta and not _is_finite(tensor):
            raise ValueError(f"Cannot {action} the model: {name} holds NaN or infinity.")


def _is_finite(tensor: Tensor) -> bool:
    """NaN spreads to both extremes. `isfinite` of the whole would take several times the tensor's memory."""
    return not tensor.numel() or all(extreme.isfinite() for extreme in (tensor.amin(), tensor.amax()))


def require_other_folder(model: Any, folder: str | os.PathLike[str]) -> None:
    """Both libraries overwrite config.json, and AutoAWQ deletes the weights that it finds."""
    source, target = Path(model.config.name_or_path, "config.json"), Path(folder, "config.json")
    if model.config.name_or_path and source.is_file() and target.is_file() and source.parent.samefile(folder):  # noqa: SIM102
        if "quantization_config" not in json.loads(source.read_bytes()):
            raise ValueError(f"Saving to {folder} would overwrite the unquantized model. Choose another folder.")
