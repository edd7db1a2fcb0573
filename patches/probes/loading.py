from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from compat_patches.record import CannotCheck

from .._shared.quantizing.saved_config import editing_config
from .conditions import best_device, upstream, without
from .tiny import TOKENS, assert_logits, logits, save_tiny_model, write_checkpoint


def load_quantized() -> None:
    upstream("transformers.quantizers")  # the interface that our loader goes through
    for method, family in (("awq", "llama"), ("gptq", "mixtral")):
        folder = Path(tempfile.mkdtemp())
        expected = write_checkpoint(folder, method, family)
        assert_logits(logits(_load(folder)), expected, f"the {method.upper()} {family} model")


def newer_config() -> None:
    folder = Path(tempfile.mkdtemp())
    rope, quantization = {"rope_type": "default", "rope_theta": 5e5}, {"quant_method": "awq"}
    settings = {"model_type": "llama", "rope_parameters": rope, "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(settings))
    config = upstream("transformers").AutoConfig.from_pretrained(folder)
    theta = config.rope_theta if "rope_theta" in vars(config) else config.rope_parameters["rope_theta"]
    assert theta == 5e5, f"rope_theta is read as {theta:g}, not 500000"
    with editing_config(folder := Path(save_tiny_model())) as saved:
        saved["quantization_config"] = None
    try:
        _load(folder)
    except AttributeError as error:
        raise AssertionError(f"a null quantization_config stops the load: {error}") from None


def quantized_lora() -> None:
    peft, model = upstream("peft"), _packed_model("llama")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    tokens = TOKENS.to(best_device())
    model(tokens, labels=tokens).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name), "an adapter has no gradient"
    expected = logits(model)
    try:
        merged = model.merge_and_unload()
    except (ValueError, RuntimeError, AttributeError) as error:
        raise AssertionError(f"the adapter cannot be merged: {error}") from None
    assert_logits(logits(merged), expected, "the merged model")


def grouped_experts() -> None:
    from compat_patches.kernels.device import GpuInfo, gpu_info
    from compat_patches.layers.linear import QuantizedLinear

    if not isinstance(gpu := gpu_info(torch.device(best_device())), GpuInfo):
        raise CannotCheck(f"our Triton kernels do not run, because {gpu}")
    folder, calls, forward = Path(tempfile.mkdtemp()), [], QuantizedLinear.forward
    expected = write_checkpoint(folder, "awq", "mixtral")
    without("transformers.skip-idle-experts")
    model = load_with_ours(folder)
    QuantizedLinear.forward = lambda self, x: calls.append(self) or forward(self, x)  # type: ignore[method-assign,func-returns-value]
    assert_logits(logits(model), expected, "the model")
    looped = [name for name, layer in model.named_modules() if layer in calls and ".experts." in name]
    assert not looped, f"{len(looped)} layers of experts were called one by one"


def _packed_model(family: str) -> Any:
    folder = Path(tempfile.mkdtemp())
    write_checkpoint(folder, "awq", family)
    return load_with_ours(folder)


def load_with_ours(folder: Path) -> Any:
    """transformers' own loader does not read quant_config.json, so whatever is installed, ours gets the call."""
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "quant_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    model = _load(folder)
    if not getattr(model, "is_quantized", False):
        raise CannotCheck("our loader does not support this release of transformers")
    return model


def _load(folder: Path) -> Any:
    return upstream("transformers").AutoModelForCausalLM.from_pretrained(
        folder, torch_dtype=torch.float16, device_map=best_device()
    )
