"""Probes of quantizing through transformers' `GPTQConfig`."""

from __future__ import annotations

import sys
from typing import Any

import torch
import transformers

from .conditions import upstream
from .tiny import GROUP_SIZE, ROUNDING_NOISE, TOKENS, assert_logits, logits, save_tiny_model, tiny_tokenizer

TEXTS = ["".join(chr(token - 1) for token in row) for row in TOKENS.tolist()]  # in the tiny tokenizer's vocabulary


def quantize_gptq() -> None:
    upstream("transformers.quantizers")
    sys.modules["gptqmodel"] = None  # type: ignore[assignment]  # the fault shows where it is missing
    folder = save_tiny_model()
    expected = logits(transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32))
    model = quantized(folder, {"device_map": "auto"})
    assert hasattr(model.model.layers[0].mlp.up_proj, "qweight"), "the model is still dense"
    assert_logits(logits(model), expected, "the quantized model", ROUNDING_NOISE)


def quantized(folder: Any, options: dict[str, Any] | None = None, **settings: Any) -> Any:
    usual = {"bits": 4, "group_size": GROUP_SIZE, "dataset": TEXTS, "tokenizer": tiny_tokenizer()}
    options = {"torch_dtype": torch.float16, **(options or {})}
    request = transformers.GPTQConfig(**{**usual, **settings})
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=request, **options)
