"""Random language models that are small enough to quantize in seconds."""

import pytest

from .libraries import upstream

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_config(family, **settings):
    transformers = upstream("transformers")
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    return transformers.AutoConfig.for_model(family, **{**SIZES, **settings})


def tiny_model(family, **settings):
    config = tiny_config(family, **settings)
    return upstream("transformers").AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
