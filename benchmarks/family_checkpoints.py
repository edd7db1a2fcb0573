"""Checkpoints of today's most used families. Their random weights are centred, so that a batch reaches many experts."""

from __future__ import annotations

import functools
import json
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

from compat_patches.patches.transformers.moe.unfuse import unfuse_experts

_POOL = (1 << 22) + 1  # random numbers, which each tensor repeats from a place of its own
_LAYER = re.compile(r".*?\.layers\.\d+\.")
_GEMMA_4 = {
    **{"hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 30, "hidden_size_per_layer_input": 0},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True},
    **{"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    **{"sliding_window": 1024, "final_logit_softcapping": 30.0},
}
_GPT_OSS = {"num_hidden_layers": 24, "num_local_experts": 32}
_QWEN3_VL = {
    "text_config": {"num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8},
    "vision_config": {"out_hidden_size": 4096},
}
# A model -> its family, its method and group size, and where its sizes differ from the defaults of its config.
FAMILIES = {
    "Qwen3.5-9B": ("qwen3_5_text", "gptq", 128, {}),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", "gptq", 128, {}),
    "gpt-oss-20b": ("gpt_oss", "gptq", 64, _GPT_OSS),
    "gpt-oss-20b-MXFP4": ("gpt_oss", "mxfp4", 32, _GPT_OSS),
    "GLM-4.7-Flash": ("glm4_moe_lite", "gptq", 128, {}),
    "Gemma-4-26B-A4B": ("gemma4_text", "gptq", 64, _GEMMA_4),
    "Qwen3-VL-8B": ("qwen3_vl", "gptq", 128, _QWEN3_VL),
}


def auto_class(config: transformers.PretrainedConfig) -> type:
    sees = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def write_family(folder: Path, name: str, **changes: int) -> None:
    """The method "gptq" packs all but routers, embeddings and the head. "mxfp4" packs gpt-oss's experts alone."""
    family, method, group_size, sizes = FAMILIES[name]
    config = transformers.AutoConfig.for_model(family, **{**sizes, **changes}, dtype="bfloat16")
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
        unfuse_experts(model, lambda _: method != "mxfp4")
    own = {} if method == "mxfp4" else {"bits": 4, "group_size": group_size, "desc_act": False, "sym": False}
    own |= {"dynamic": {r"-:.*visual.*": {}}} if hasattr(config, "vision_config") else {}
    config.quantization_config = {"quant_method": method, **own}
    config.save_pretrained(folder)

    shards: dict[str, list[str]] = {}
    tensors = model.state_dict()
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        del tensors["lm_head.weight"]
    for key in tensors:
        shards.setdefault(layer[0] if (layer := _LAYER.match(key)) else key, []).append(key)

    def write(number: int, keys: list[str]) -> dict[str, str]:
        shard, file = {}, f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        for key in keys:
            path, _, name = key.rpartition(".")
            module = model.get_submodule(path)
            if method == "mxfp4" and name.endswith("_proj"):
                parts = _mxfp4(name, *tensors[key].shape)
            elif method != "mxfp4" and name == "weight" and _is_packed(path, module):
                parts = _packed(module.in_features, module.out_features, group_size)
            else:
                parts = {name: _dense(name, tensors[key].shape, config.dtype)}
            if path.endswith("k_norm") and model.get_submodule(path.rpartition(".")[0]).scaling == 1:
                parts[name] *= len(parts[name]) ** -0.5  # Gemma 4 has the scale of its scores in these weights
            shard |= {f"{path}.{part}": tensor for part, tensor in parts.items()}
        save_file(shard, folder / file, {"format": "pt"})
        return dict.fromkeys(shard, file)

    with ThreadPoolExecutor(4) as threads:
        places = list(threads.map(write, range(len(shards)), shards.values()))
    index = {"metadata": {}, "weight_map": {key: file for own in places for key, file in own.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _is_packed(path: str, module: nn.Module) -> bool:
    return type(module) is nn.Linear and bool(_LAYER.match(path)) and module.out_features > 256 and "router" not in path


@functools.cache
def _pool(dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return torch.empty(_POOL).uniform_(-1, 1).to(dtype)
    return torch.randint(-(2**31), 2**31 - 1, (_POOL,), dtype=dtype)


def _noise(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Any integers, or floats from -1 to 1. Copying is many times as fast as drawing."""
    pool, count, start = _pool(dtype), math.prod(shape), random.randrange(_POOL // 2)
    stretch = pool[start:]
    return torch.cat([stretch] * (count // len(stretch)) + [stretch[: count % len(stretch)]]).view(shape)


def _dense(name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if len(shape) > 1:
        return _noise(tuple(shape), dtype).mul_(shape[-1] ** -0.5)
    return torch.full(shape, 0.0 if "bias" in name else 1.0, dtype=dtype)


def _mxfp4(name: str, experts: int, k: int, n: int) -> dict[str, Tensor]:
    scales = torch.full((experts, n, k // 32), 125 - k.bit_length() // 2, dtype=torch.uint8)
    return {f"{name}_blocks": _noise((experts, n, k // 32, 4), torch.int32).view(torch.uint8), f"{name}_scales": scales}


def _packed(k: int, n: int, group_size: int) -> dict[str, Tensor]:
    groups = k // group_size
    zeros = torch.tensor([0x66666666, 0x77777777]).int()  # 7 and 8 in turn, since GPTQ stores one less
    return {
        "qweight": _noise((k // 8, n), torch.int32),
        "qzeros": zeros[torch.arange(groups) % 2, None].expand(groups, n // 8).contiguous(),
        "scales": _noise((groups, n), torch.float16).add_(2).mul_(k**-0.5 / 16),
        "g_idx": torch.arange(k, dtype=torch.int32) // group_size,
    }
