"""Which settings of a `GPTQConfig` we can follow, which of them other loaders accept, and what is saved of them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from compat_patches import __version__
from compat_patches.layers.experts import OwnGateExpert
from compat_patches.quantizing.recipe import Recipe

from .blocks import Blocks

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # what each format subtracts from a zero point
_ANY_BACK_END = (None, "auto", "auto_trainable")
_PORTABLE_GROUP_SIZES = (128, 64, 32)  # vLLM's Marlin kernel takes no others, but for -1


def obstacle(settings: Any) -> str | None:
    """A setting that only gptqmodel can follow."""
    if _packing(settings) not in _ZERO_OFFSETS:
        return f"Cannot quantize to the format {_packing(settings)!r} without gptqmodel: use gptq or gptq_v2."
    if (back_end := getattr(settings, "backend", None)) not in _ANY_BACK_END:
        return f"Cannot quantize for backend={back_end!r} without gptqmodel. Leave `backend` out."
    return None


def recipe_of(settings: Any) -> Recipe:
    if reason := obstacle(settings):
        raise ValueError(reason)
    named_alike = {name: getattr(settings, name) for name in Recipe._fields if hasattr(settings, name)}
    return Recipe(**named_alike, zero_offset=_ZERO_OFFSETS[_packing(settings)])


def portable_group_size(inputs: Mapping[str, int]) -> int | None:
    """The largest that divides the inputs of all these layers."""
    return next((size for size in _PORTABLE_GROUP_SIZES if not any(count % size for count in inputs.values())), None)


def misfit(group_size: int, inputs: Mapping[str, int]) -> str | None:
    """Our loader reads a shorter last group, and vLLM's and gptqmodel's do not."""
    for path, count in inputs.items():
        if count % group_size:
            size = portable_group_size(inputs)
            advice = f" A group size of {size} divides every layer." if size else ""
            return f"The group size {group_size} does not divide the {count} inputs of {path}.{advice}"
    return None


def saved_settings(settings: Any, blocks: Blocks) -> Any:
    """Without the tokenizer and the samples, which are no part of the model."""
    saved = copy.copy(settings)
    saved.tokenizer = None
    saved.dataset = settings.dataset if isinstance(settings.dataset, str) else None
    saved.block_name_to_quantize = blocks.path
    packed, has_dense_layers = blocks.packed_names()
    # Without this list, other loaders take a router to be quantized too.
    saved.modules_in_block_to_quantize = [packed] if has_dense_layers else None
    saved.meta = {**(getattr(settings, "meta", None) or {}), "quantizer": [f"compat-patches:{__version__}"]}
    if any(isinstance(module, OwnGateExpert) for module in blocks.modules.modules()):
        saved.meta["gate_up"] = "halves"  # see gate_up.py
    return saved


def _packing(settings: Any) -> str:
    return str(getattr(settings, "format", None) or getattr(settings, "checkpoint_format", "gptq"))
