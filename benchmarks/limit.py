"""The rate at which the GPU's memory could deliver the weights that one token needs."""

from __future__ import annotations

import json
from pathlib import Path

import torch
import transformers


def bytes_per_token(folder: Path) -> float:
    """Of a checkpoint: all but the embedding, unless that is the head too, and the experts that a token leaves out."""
    config, sizes = transformers.AutoConfig.from_pretrained(folder), {}
    for file in folder.glob("*.safetensors"):
        with file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        sizes |= {key: own["data_offsets"][1] - own["data_offsets"][0] for key, own in header.items() if "shape" in own}

    def share_of(key: str) -> float:
        if ".experts." in key:
            top_k = getattr(config, "num_experts_per_tok", None) or config.top_k_experts
            return top_k / (getattr(config, "num_local_experts", None) or config.num_experts)
        return "visual" not in key and ("embed_tokens" not in key or "lm_head.weight" not in sizes)

    return sum(share_of(key) * size for key, size in sizes.items() if not key.endswith("g_idx"))


def tokens_per_second(folder: Path) -> float:
    """By the GPU's nominal bandwidth: 3.35 TB/s on an H100."""
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8 / bytes_per_token(folder)
