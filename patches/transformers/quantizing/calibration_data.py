"""From the `dataset` of a `GPTQConfig`, or the command's texts, to batches of tokens."""

from __future__ import annotations

import importlib
import random
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..._shared.scoped import substituted

Batch = dict[str, Tensor]
_LONGEST_SAMPLE = 4028  # optimum's limit on a sample of a named data set
_WINDOW, _WINDOWS = 2048, 128  # as in the GPTQ paper
_CHARACTERS_PER_PIECE = 8192
_NAMES_OF_THE_CONTEXT = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_RESERVED_POSITIONS = 2  # RoBERTa and its kin count their positions from there

Sample = Any  # a text, or a list of chat messages


def batches(settings: Any, config: Any) -> list[Batch]:
    samples = _named(settings, config) if isinstance(settings.dataset, str) else settings.dataset
    tokenizer = _tokenizer(settings, config) if any(isinstance(sample, str) for sample in samples) else None
    rows = [row for number, sample in enumerate(samples) for row in _rows(number, sample, tokenizer)]
    # Only rows of one length share a batch, since padding would count among a layer's inputs.
    alike = (torch.stack(list(same)) for _, same in groupby(sorted(rows, key=len), len))
    return [batch_of(tokens) for stack in alike for tokens in stack.split(settings.batch_size)]


def windows(samples: Sequence[Sample], tokenizer: Any, config: Any) -> list[Batch]:
    """Joins the samples and cuts them into windows. Of more than is needed, it takes pieces from all over."""
    length = min(_WINDOW, _context_length(config))
    pieces = [piece for sample in samples for piece in _pieces(sample)]
    random.Random(0).shuffle(pieces)
    tokens: list[int] = []
    while pieces and len(tokens) < length * _WINDOWS:
        is_text = isinstance(piece := pieces.pop(), str)
        text = piece if is_text else tokenizer.apply_chat_template(piece, tokenize=False)
        tokens += tokenizer(text, add_special_tokens=is_text, verbose=False)["input_ids"]
    if not tokens:
        raise ValueError("The model's tokenizer finds no tokens in the calibration data.")
    return [batch_of(row[None]) for row in torch.tensor(tokens).split(length)[:_WINDOWS]]


def _pieces(sample: Sample) -> list[Sample]:
    if not isinstance(sample, str):
        return [sample]
    return [sample[start : start + _CHARACTERS_PER_PIECE] for start in range(0, len(sample), _CHARACTERS_PER_PIECE)]


def batch_of(tokens: Tensor) -> Batch:
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _context_length(config: Any) -> int:
    text = getattr(config, "text_config", config)
    limits = (getattr(text, name, None) or 0 for name in _NAMES_OF_THE_CONTEXT)
    return next((limit - _RESERVED_POSITIONS for limit in limits if limit > 0), _WINDOW)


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
    length = settings.model_seqlen or min(_LONGEST_SAMPLE, _context_length(config))
    return data.get_dataset(settings.dataset, _tokenizer(settings, config), seqlen=length, split="train")
