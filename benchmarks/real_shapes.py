"""Checkpoints with the shapes of published models, and random weights. Speed does not depend on the values."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from .random_layers import METHODS, dense

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
MODELS = {
    "Llama-3-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
    },
    "Qwen2.5-0.5B": {
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "tie_word_embeddings": True,
    },
    "Qwen3-4B": {
        **_QWEN3,
        "model_type": "qwen3",
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "Qwen3-30B-A3B": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}


def write_checkpoint(folder: Path, name: str, method: str, **changes: int) -> None:
    """`method` is a key of METHODS. Each decoder layer is a shard, all of one content."""
    sizes = {**MODELS[name], **changes}
    config = transformers.AutoConfig.for_model(**sizes, torch_dtype="float16")
    if settings := METHODS[method].settings:
        config.quantization_config = settings
    config.save_pretrained(folder)

    hidden, layer = sizes["hidden_size"], _decoder_layer(sizes, method)
    words = dense(hidden, sizes["vocab_size"])
    shards = [{"model.embed_tokens.weight": words, "model.norm.weight": torch.ones(hidden).half()}]
    shards += [] if sizes.get("tie_word_embeddings") else [{"lm_head.weight": words}]
    shards += [{f"model.layers.{n}.{key}": t for key, t in layer.items()} for n in range(sizes["num_hidden_layers"])]
    files = {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda file: save_file(files[file], folder / file, {"format": "pt"}), files))
    index = {"metadata": {}, "weight_map": {key: file for file, shard in files.items() for key in shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _decoder_layer(sizes: dict, method: str) -> dict[str, Tensor]:
    hidden, width = sizes["hidden_size"], sizes["head_dim"]
    queries, keys = sizes["num_attention_heads"] * width, sizes["num_key_value_heads"] * width
    shapes = {"q": (hidden, queries), "k": (hidden, keys), "v": (hidden, keys), "o": (queries, hidden)}
    linears = {f"self_attn.{name}_proj": shape for name, shape in shapes.items()}
    experts, inner = sizes.get("num_experts"), sizes.get("moe_intermediate_size") or sizes["intermediate_size"]
    for mlp in [f"mlp.experts.{n}" for n in range(experts)] if experts else ["mlp"]:
        linears |= {f"{mlp}.{name}_proj": (hidden, inner) for name in ("gate", "up")}
        linears[f"{mlp}.down_proj"] = inner, hidden

    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if sizes["model_type"].startswith("qwen3"):
        norms |= {"self_attn.q_norm": width, "self_attn.k_norm": width}
    tensors = {f"{name}.weight": torch.ones(size).half() for name, size in norms.items()}
    if sizes["model_type"] == "qwen2":
        tensors |= {f"self_attn.{name}_proj.bias": dense(shapes[name][1], 1)[0] for name in "qkv"}
    tensors |= {"mlp.gate.weight": dense(hidden, experts)} if experts else {}
    for name, shape in linears.items():
        tensors |= {f"{name}.{part}": tensor for part, tensor in METHODS[method].linear(*shape).items()}
    return tensors
