"""From the `dataset` of a `GPTQConfig` to batches of tokens."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..._shared.scoped import substituted

Batch = dict[str, Tensor]
_LONGEST_SAMPLE = 4028  # optimum's limit on a sample of a named data set


def batches(settings: Any, config: Any) -> list[Batch]:
    samples = _named(settings, config) if isinstance(settings.dataset, str) else settings.dataset
    tokenizer = _tokenizer(settings, config) if any(isinstance(sample, str) for sample in samples) else None
    rows = [row for number, sample in enumerate(samples) for row in _rows(number, sample, tokenizer)]
    size = settings.batch_size
    return [_padded(rows[start : start + size], settings.pad_token_id or 0) for start in range(0, len(rows), size)]


def _rows(number: int, sample: Any, tokenizer: Any) -> list[Tensor]:
    """A sample is a text, or what a tokenizer made of one or of several."""
    encoded = tokenizer(sample) if isinstance(sample, str) else sample
    if not isinstance(encoded, Mapping) or "input_ids" not in encoded:
        raise ValueError(f"Calibration example {number} is neither a text nor a dictionary with `input_ids`.")
    tokens = torch.atleast_2d(torch.as_tensor(encoded["input_ids"])).long()
    mask = torch.as_tensor(encoded.get("attention_mask", torch.ones_like(tokens))).reshape(tokens.shape).bool()
    if not mask.any(1).all():
        raise ValueError(f"Calibration example {number} has no tokens.")
    return [row[kept] for row, kept in zip(tokens, mask)]


def _padded(rows: list[Tensor], pad_token: int) -> Batch:
    """On the right, where causal attention hides it from the real tokens."""
    return {
        "input_ids": pad_sequence(rows, batch_first=True, padding_value=pad_token),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
    }


def _tokenizer(settings: Any, config: Any) -> Any:
    given = config.name_or_path if settings.tokenizer is None else settings.tokenizer
    if callable(given):
        return given
    try:
        return importlib.import_module("transformers").AutoTokenizer.from_pretrained(given)
    except Exception as error:
        raise ValueError(f"Cannot load a tokenizer from {given}. Pass one to GPTQConfig as `tokenizer`.") from error


def _named(settings: Any, config: Any) -> Any:
    # optimum.gptq would import gptqmodel, which here is missing or broken.
    with substituted(importlib.import_module("optimum.utils"), is_gptqmodel_available=lambda: False):
        data = importlib.import_module("optimum.gptq.data")
    text_config = getattr(config, "text_config", config)
    length = settings.model_seqlen or min(_LONGEST_SAMPLE, getattr(text_config, "max_position_embeddings", 2048))
    return data.get_dataset(settings.dataset, _tokenizer(settings, config), seqlen=length, split="train")
