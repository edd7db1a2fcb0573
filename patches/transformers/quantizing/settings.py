"""Which settings of a `GPTQConfig` we can follow, and what is saved of them."""

from __future__ import annotations

import copy
from typing import Any

from compat_patches import __version__
from compat_patches.engine.versions import installed_version

from .blocks import Blocks

ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # what each format subtracts from a zero point
_ANY_BACK_END = (None, "auto", "auto_trainable")


def packing_of(settings: Any) -> str:
    return str(getattr(settings, "format", None) or getattr(settings, "checkpoint_format", "gptq"))


def check_settings(settings: Any) -> None:
    if not settings.dataset:
        raise ValueError("Quantizing needs calibration data, and the `dataset` of GPTQConfig is missing or empty.")
    if packing_of(settings) not in ZERO_OFFSETS:
        raise ValueError(f"Cannot quantize to the format {packing_of(settings)!r} with auto-gptq: use gptq or gptq_v2.")
    if (back_end := getattr(settings, "backend", None)) not in _ANY_BACK_END:
        raise ValueError(f"Cannot quantize for backend={back_end!r}, which is gptqmodel's. Leave `backend` out.")
    if settings.batch_size < 1:
        raise ValueError(f"batch_size is {settings.batch_size}, but must be at least 1.")


def saved_settings(settings: Any, blocks: Blocks) -> Any:
    """Without the tokenizer and the samples, which are no part of the model."""
    saved = copy.copy(settings)
    saved.tokenizer = None
    saved.dataset = settings.dataset if isinstance(settings.dataset, str) else None
    saved.block_name_to_quantize = blocks.path
    packed, has_dense_layers = blocks.packed_names()
    # Without this list, other loaders take a router to be quantized too.
    saved.modules_in_block_to_quantize = [packed] if has_dense_layers else None
    tools = [f"compat-patches:{__version__}", f"auto-gptq:{installed_version('auto-gptq')}"]
    saved.meta = {**(getattr(settings, "meta", None) or {}), "quantizer": tools}
    return saved
