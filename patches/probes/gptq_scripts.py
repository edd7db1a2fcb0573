"""Probes that go through auto-gptq's own model class, as a user's script does."""

from __future__ import annotations

import importlib
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from .conditions import best_device, gpus, hide_gpus, refusal, upstream
from .tiny import (
    GROUP_SIZE,
    ROUNDING_NOISE,
    TOKENS,
    assert_experts_packed,
    assert_logits,
    logits,
    save_tiny_model,
    tiny_model,
    write_checkpoint,
)


def moved_names() -> None:
    importlib.import_module("auto_gptq")


def hub_options() -> None:
    _load_dense(save_tiny_model())


def torch_init() -> None:
    before, folder = tiny_model().state_dict(), Path(tempfile.mkdtemp())
    write_checkpoint(folder, "gptq")
    _load_quantized(folder, inject_fused_attention=False)
    assert torch.nn.init.normal_(torch.zeros(8)) is not None, "torch.nn.init.normal_ does nothing"
    after = tiny_model().state_dict()
    assert all(map(torch.equal, before.values(), after.values())), "the same seed now gives another model"


def cpu() -> None:
    hide_gpus()
    model = _quantized_like_the_original("llama")
    assert model.generate(input_ids=TOKENS, min_new_tokens=2, max_new_tokens=2).shape[1] == TOKENS.shape[1] + 2


def checks() -> None:
    model = _load_dense(save_tiny_model(), group_size=48)
    with refusal("q_proj", of="a group size that divides no layer"):
        _quantize(model)


def calibration() -> None:
    _quantized_like_the_original("qwen2")
    # One token reaches two of the eight experts. Their weights are compared, since rounding sways a router's choice.
    folder = save_tiny_model("mixtral", num_local_experts=8, num_hidden_layers=1)
    model, dense = _load_dense(folder), load_file(Path(folder, "model.safetensors"))
    _quantize(model, torch.full_like(TOKENS, 5))
    experts = next(module for name, module in model.model.named_modules() if name.endswith(".experts"))
    weights = {key.partition(".experts.")[2]: weight.float() for key, weight in dense.items() if ".experts." in key}
    for key, weight in weights.items():
        layer = experts.get_submodule(key.removesuffix(".weight"))
        error = (layer(torch.eye(weight.shape[1]).to(layer.scales)).T.float().cpu() - weight).norm() / weight.norm()
        assert error < ROUNDING_NOISE, f"the weight of a quantized expert is off by {error:.1%}"


def damping() -> None:
    model = _load_dense(save_tiny_model(num_hidden_layers=1), damp_percent=1e-9)
    expected = logits(model.model)
    _quantize(model)
    assert_logits(logits(model.model), expected, "the model that had too little damping", ROUNDING_NOISE)


def zero_points() -> None:
    layer = upstream("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear(4, GROUP_SIZE, 64, 32, False)
    zeros = (torch.arange(32.0) % 16)[:, None].repeat(1, 2)
    dense = torch.nn.Linear(64, 32, bias=False)
    dense.weight.data.zero_()
    layer.pack(dense, torch.ones_like(zeros), zeros.clone(), torch.arange(64) // GROUP_SIZE)
    read = ((layer.qzeros[..., None] >> torch.arange(0, 32, 4)) + 1).flatten(1) & 15
    assert torch.equal(read, zeros.T.long()), "a zero point of 0 overwrites its neighbours"


def new_models() -> None:
    model = _quantized_like_the_original("qwen2_moe", num_hidden_layers=1)
    assert_experts_packed(model.model)


def offload() -> None:
    accelerate, model = upstream("accelerate"), _load_dense(save_tiny_model())
    expected, parts = logits(model.model), [f"model.{name}" for name, _ in model.model.model.named_children()]
    places = {name: "cpu" for name in [*parts, "model.layers.1"] if name != "model.layers"}
    places.update(dict.fromkeys(("model.embed_tokens", "model.layers.0", "lm_head"), "cuda:0"))
    with gpus(1) as real:
        if real:
            accelerate.dispatch_model(model.model, places)  # as `max_memory` does
            _quantize(model)
        else:  # the stand-ins cannot follow a whole quantization, so only its last step
            upstream("auto_gptq.modeling._utils").simple_dispatch_model(model.model, places)
        assert_logits(logits(model.model), expected, "the offloaded model", ROUNDING_NOISE)


def saving() -> None:
    model = _load_dense(save_tiny_model("mixtral", num_local_experts=8, num_hidden_layers=1, rope_theta=5e5))
    _quantize(model)
    folder = Path(tempfile.mkdtemp())
    model.save_quantized(str(folder))
    config = json.loads((folder / "config.json").read_bytes())
    assert config.get("rope_theta") == 5e5, "config.json lacks rope_theta, for which transformers 4 takes its default"
    assert "modules_in_block_to_quantize" in config["quantization_config"], "config.json calls the router quantized"


def fusing() -> None:
    folder = Path(tempfile.mkdtemp())
    expected = write_checkpoint(folder, "gptq")
    assert_logits(logits(_load_quantized(folder, inject_fused_attention=True).model), expected, "the fused model")


def _load_dense(folder: str, group_size: int = GROUP_SIZE, damp_percent: float = 0.1) -> Any:
    auto_gptq = upstream("auto_gptq")
    settings = auto_gptq.BaseQuantizeConfig(bits=4, group_size=group_size, desc_act=False, damp_percent=damp_percent)
    return auto_gptq.AutoGPTQForCausalLM.from_pretrained(folder, settings)


def _load_quantized(folder: Path, **options: Any) -> Any:
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": GROUP_SIZE, "desc_act": False}))
    load = upstream("auto_gptq").AutoGPTQForCausalLM.from_quantized
    return load(str(folder), device=best_device(), model_basename="model", disable_exllamav2=True, **options)


def _quantize(model: Any, tokens: Tensor = TOKENS) -> None:
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in tokens.tolist()], batch_size=2)


def _quantized_like_the_original(family: str, **settings: Any) -> Any:
    model = _load_dense(save_tiny_model(family, **settings))
    expected = logits(model.model)
    _quantize(model)
    assert_logits(logits(model.model), expected, f"the quantized {family} model", ROUNDING_NOISE)
    return model
