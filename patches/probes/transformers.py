from __future__ import annotations

import inspect
from typing import Any

import torch

from .conditions import gpus, upstream, without

_SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2}


@torch.no_grad()
def rotary_device() -> None:
    """The layers are on a GPU and the rotary embedding is not, as a layer-by-layer quantizer leaves them."""
    transformers = upstream("transformers")
    config = transformers.LlamaConfig(**_SIZES, **_HEADS)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    rotaries = [module for module in model.modules() if "Rotary" in type(module).__name__]
    with gpus(1):
        model, tokens = model.to("cuda:0"), torch.arange(8)[None].to("cuda:0")
        want = model(tokens, use_cache=False).logits
        for rotary in rotaries:
            rotary.cpu()
        assert torch.equal(model(tokens, use_cache=False).logits, want), "the logits depend on where the tables were"
        # From 4.50 the frequencies follow the input, but the positions still do not.
        if "position_ids" in inspect.signature(rotaries[-1].forward).parameters:
            cos, _ = rotaries[-1](torch.ones(1, 2, 8, 32, device="cuda:0"), torch.arange(8)[None])
            assert cos.is_cuda, "the embedding is not on the device of its input"


@torch.no_grad()
def skip_idle_experts() -> None:
    without("transformers.grouped-experts")
    for block in _moe_blocks():
        idle: list[bool] = []
        for layer in block.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_pre_hook(lambda _, inputs, idle=idle: idle.append(not inputs[0].numel()))
        options = {"padding_mask": None} if "padding_mask" in inspect.signature(block.forward).parameters else {}
        block.eval()(torch.randn(1, 1, 64), **options)
        assert not any(idle), f"{type(block).__name__} made {sum(idle)} calls with no tokens"


def _moe_blocks() -> list[Any]:
    """Upstream cured Mixtral and Qwen2-MoE in 4.52, and NLLB only in 5.0."""
    transformers, blocks = upstream("transformers"), []
    for family, name in (("qwen2_moe", "Qwen2MoeSparseMoeBlock"), ("mixtral", "MixtralSparseMoeBlock")):
        if family in transformers.CONFIG_MAPPING:
            config = transformers.AutoConfig.for_model(family, **_SIZES, **_HEADS, **_EXPERTS)
            model = transformers.AutoModel.from_config(config)
            blocks += [module for module in model.modules() if type(module).__name__ == name]
    nllb = upstream("transformers.models.nllb_moe.modeling_nllb_moe")
    return [*blocks, nllb.NllbMoeSparseMLP(transformers.NllbMoeConfig(d_model=64, num_experts=8), 32)]
