"""Probes that go through AutoAWQ's own model class, as a user's script does."""

from __future__ import annotations

import importlib
import inspect
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from compat_patches.editor import unpatched
from compat_patches.probing.run import note_stand_in
from compat_patches.record import CannotCheck

from .conditions import hide_gpus, refusal, upstream
from .tiny import (
    GROUP_SIZE,
    TOKENS,
    assert_experts_packed,
    assert_logits,
    logits,
    save_tiny_model,
    tiny_tokenizer,
    write_checkpoint,
)
from .tiny_vision import text_part, write_llava_checkpoint

_RESCALE_ONLY: dict[str, Any] = {"export_compatible": True, "apply_clip": False}


def moved_names() -> None:
    importlib.import_module("awq")


def vision_models() -> None:
    folder = Path(tempfile.mkdtemp())
    expected = write_llava_checkpoint(folder)
    model = _auto().from_quantized(str(folder), fuse_layers=False).model
    assert_logits(logits(text_part(model)), expected, "the loaded LLaVA")


def cpu() -> None:
    hide_gpus()
    quantizer = upstream("awq.quantize.quantizer").AwqQuantizer
    quantizer.quantize = unpatched(quantizer.quantize)  # our other patches would refuse before the fault shows
    _assert_rescaling_is_harmless("llama")

    folder = Path(tempfile.mkdtemp())
    expected = write_checkpoint(folder)
    model = _auto().from_quantized(str(folder), fuse_layers=False)
    assert_logits(logits(model.model), expected, "the loaded model")


def checks() -> None:
    first, second = (_auto().from_pretrained(save_tiny_model()) for _ in range(2))
    with refusal("q_proj", of="a group size that divides no layer"):
        _quantize(first, group_size=48)
    with refusal("quantize()", of="saving a model that is not quantized"):
        second.save_quantized(tempfile.mkdtemp())


def calibration() -> None:
    model = _auto().from_pretrained(save_tiny_model("qwen2"), use_cache=True)
    _quantize(model, **_RESCALE_ONLY)
    caches = [value for value in model.quantizer.module_kwargs.values() if hasattr(value, "get_seq_length")]
    cached, length = max((cache.get_seq_length() for cache in caches), default=0), TOKENS.shape[1]
    assert cached <= length, f"calibrating on {length} tokens attends to {cached} cached ones"

    model = _auto().from_pretrained(save_tiny_model("qwen2"), attn_implementation="eager")  # eager makes a mask
    _quantize(model, n_parallel_calib_samples=1, **_RESCALE_ONLY)


def experts() -> None:
    model = _auto().from_pretrained(save_tiny_model("mixtral", num_hidden_layers=1))
    _quantize(model, torch.full_like(TOKENS, 5))  # one token reaches two of the four experts
    assert_experts_packed(model.model)


def router_scaling() -> None:
    _assert_rescaling_is_harmless("mixtral")


def saving() -> None:
    model = _auto().from_pretrained(save_tiny_model(num_hidden_layers=1, rope_theta=5e5, tie_word_embeddings=True))
    _quantize(model, **_RESCALE_ONLY)
    folder = Path(tempfile.mkdtemp())
    model.save_quantized(str(folder))
    config, tensors = json.loads((folder / "config.json").read_bytes()), load_file(folder / "model.safetensors")
    assert config.get("rope_theta") == 5e5, "config.json lacks rope_theta, for which transformers 4 takes 10000"
    assert "model.embed_tokens.weight" in tensors, "the checkpoint lacks its embedding"
    assert "quantization_config" not in config, "config.json calls a model quantized that was only rescaled"


def fusing() -> None:
    _stand_in_for_fused_kernels()
    scaled, plain = Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
    expected = write_checkpoint(scaled, rope_scaling={"type": "linear", "factor": 8.0})
    assert_logits(logits(_auto().from_quantized(str(scaled)).model), expected, "a model with rope_scaling")

    expected, model = write_checkpoint(plain), _auto().from_quantized(str(plain)).model
    padded = torch.nn.functional.pad(TOKENS, (8, 0)).to(next(model.parameters()).device)
    with torch.no_grad():
        got = model(padded, attention_mask=(padded > 0).long()).logits[:, 8:].float().cpu()
    assert_logits(got, expected, "a padded batch")


def _auto() -> Any:
    if "max_calib_seq_len" not in inspect.signature(upstream("awq.models.base").BaseAWQForCausalLM.quantize).parameters:
        raise CannotCheck("the probe needs the calibration options of autoawq 0.2.6")
    return upstream("awq").AutoAWQForCausalLM


def _quantize(model: Any, tokens: Tensor = TOKENS, group_size: int = GROUP_SIZE, **options: Any) -> None:
    settings = {"q_group_size": group_size, "w_bit": 4, "zero_point": True, "version": "GEMM"}
    model.quantize(tiny_tokenizer(), settings, tokens.tolist(), max_calib_seq_len=tokens.shape[1], **options)


def _assert_rescaling_is_harmless(family: str) -> None:
    """What AWQ divides one layer by, it multiplies the next by. Until it rounds, the model computes the same."""
    model = _auto().from_pretrained(save_tiny_model(family))
    expected = logits(model.model)
    _quantize(model, **_RESCALE_ONLY)
    assert_logits(logits(model.model.cpu()), expected, "a model that was only rescaled", limit=0.005)


def _stand_in_for_fused_kernels() -> None:
    """What the fused model asks of awq_ext and flash-attn for a prompt."""

    def normalise(x: Tensor, weight: Tensor, out: Tensor, epsilon: float) -> None:
        out.copy_(x * (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight)

    def attend(q: Tensor, k: Tensor, v: Tensor, **_: object) -> Tensor:
        heads = [tensor.transpose(1, 2).float() for tensor in (q, k, v)]
        attended = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)  # type: ignore[misc,arg-type]
        return attended.transpose(1, 2).to(q.dtype).contiguous()

    note_stand_in("awq_ext and flash-attn")
    upstream("awq")
    extension = SimpleNamespace(layernorm_forward_cuda=normalise)
    vars(sys.modules["awq.models.base"]).update(try_import=lambda name: (extension, ""))
    vars(sys.modules["awq.modules.fused.norm"]).update(awq_ext=extension, AWQ_INSTALLED=True)
    vars(sys.modules["awq.modules.fused.attn"]).update(flash_attn_func=attend, FA_INSTALLED=True)
