"""A tiny random LLaVA, and its AWQ checkpoint under the names that the published ones have."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from .tiny import tiny_model, write_checkpoint


def tiny_llava() -> Any:
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(vision_config=vision.to_dict(), text_config=tiny_model().config.to_dict())
    return transformers.LlavaForConditionalGeneration(config).eval()  # type: ignore[no-untyped-call]


def text_part(llava: Any) -> Any:
    """Before transformers 4.52 that is a whole language model, and LLaVA itself may insist on an image."""
    return llava if hasattr(llava, "lm_head") else llava.language_model


def write_llava_checkpoint(folder: Path) -> Tensor:
    """Returns its right logits for text, which are those of the Llama inside."""
    model, weights = tiny_llava(), folder / "model.safetensors"
    expected = write_checkpoint(folder)
    settings = json.loads((folder / "config.json").read_bytes())["quantization_config"]
    decoder = {f"language_model.{key}": tensor.clone() for key, tensor in load_file(weights).items()}
    model.half().save_pretrained(folder)
    others = {key: t.clone() for key, t in load_file(weights).items() if "vision" in key or "projector" in key}
    save_file({**decoder, **others}, weights, {"format": "pt"})
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    return expected
