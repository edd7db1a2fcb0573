"""AutoGPTQ's and AutoAWQ's own layer-by-layer loops over a model that starts on the CPU."""

import copy
from unittest import mock

import torch

from .libraries import upstream


def quantize_with_gptq(model, tokens):
    """Returns the quantized copy's tensors."""
    auto_gptq, auto = upstream("auto_gptq"), upstream("auto_gptq.modeling.auto")
    wrapper = auto.GPTQ_CAUSAL_LM_MODEL_MAP[model.config.model_type](
        copy.deepcopy(model), False, auto_gptq.BaseQuantizeConfig(bits=4, group_size=64)
    )
    wrapper.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in tokens.tolist()])
    return _tensors(wrapper.model)


def quantize_with_awq(model, folder, gpus):
    """Returns the quantized copy's tensors. AutoAWQ deals the layers out to as many GPUs as it sees."""
    awq, tokenizers = upstream("awq"), upstream("tokenizers")
    words = [f"w{i}" for i in range(model.config.vocab_size)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    texts = [" ".join(words[start::4]) for start in range(4)]

    model.save_pretrained(folder)
    wrapper = awq.AutoAWQForCausalLM.from_pretrained(str(folder), device_map=None)
    # Collecting garbage, which it does at every step, takes far longer than quantizing this model.
    with (
        mock.patch("gc.collect"),
        mock.patch.multiple(torch.cuda, device_count=lambda: gpus, is_available=lambda: True),
    ):
        wrapper.quantize(
            upstream("transformers").PreTrainedTokenizerFast(tokenizer_object=tokenizer),
            quant_config={"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"},
            calib_data=texts,
            max_calib_seq_len=32,
        )
    return _tensors(wrapper.model)


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    assert any(name.endswith("qweight") for name in got)
    assert [name for name in got if not torch.equal(got[name], want[name])] == []


def _tensors(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}
