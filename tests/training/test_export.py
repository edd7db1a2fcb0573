"""transformers.dequantize, and merging: the result is the model that transformers builds from the dense checkpoint."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from compat_patches.passes import dequantize
from compat_patches.patches.probes.tiny import TOKENS
from tests.processes import run_python

from .twins import adapted, assert_same, logits, write_twins

MODELS = [
    ("awq", "llama"),
    ("act-order", "qwen2"),
    ("gptq", "mixtral"),
    ("compressed-tensors", "qwen2_moe"),
    ("gptq", "gpt2"),
    ("gptq", "gpt_oss"),
    ("mxfp4", "gpt_oss"),
    ("fp8", "qwen2_moe"),
]
WITHOUT_US = """
import sys, torch, transformers
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32)
    torch.save(model(torch.load(f"{folder}/tokens.pt")).logits, f"{folder}/logits.pt")
assert "compat_patches" not in sys.modules
"""


def structure(model):
    return {path: type(module) for path, module in model.named_modules()}


@pytest.mark.parametrize(("form", "family"), MODELS)
def test_dequantize_gives_the_dense_model_and_its_files(twins, form, family, tmp_path):
    pair = twins(form, family)
    model, dense = pair.packed().dequantize(), pair.dense()
    assert structure(model) == structure(dense) and not getattr(model, "is_quantized", False)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_same(logits(model), logits(dense))
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_bytes())
    saved, expected = (load_file(folder / "model.safetensors") for folder in (tmp_path, pair.folder / "dense"))
    assert saved.keys() == expected.keys()
    assert all(torch.equal(saved[key], expected[key].float()) for key in saved)


@pytest.mark.slow
def test_a_merged_model_loads_without_us(peft, twins, tmp_path):
    expected = {}
    for form, family in MODELS[1:4]:
        model = adapted(twins(form, family).packed(), peft.LoraConfig(target_modules="all-linear"))
        expected[tmp_path / family] = logits(model)
        model.merge_and_unload().save_pretrained(tmp_path / family)
        torch.save(TOKENS, tmp_path / family / "tokens.pt")
    run_python("-c", WITHOUT_US, *expected)
    for folder, want in expected.items():
        assert_same(torch.load(folder / "logits.pt"), want)


def test_dequantize_takes_a_dtype(twins):
    model = twins().packed().dequantize(dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert_same(logits(model), logits(twins().dense()), 0.05)


def test_an_adapter_stays_on_a_dequantized_model(peft, twins):
    model = adapted(twins().packed(), peft.LoraConfig(target_modules=["q_proj"]))
    before = logits(model)
    model.dequantize()
    assert not model.get_base_model().model.layers[0].mlp.up_proj.weight.requires_grad
    model.merge_adapter()
    assert_same(logits(model), before)


def test_a_model_that_would_not_fit_is_left_as_it_was(peft, twins, monkeypatch):
    model = adapted(twins().packed(), peft.LoraConfig(target_modules=["q_proj"]))
    before, keys = logits(model), list(model.state_dict())
    monkeypatch.setattr(dequantize, "free_bytes", lambda device: 200_000)
    for call in (model.dequantize, model.merge_and_unload):
        with pytest.raises(MemoryError, match=r"needs 0\.4 MiB more on cpu, where 0\.2 MiB are free"):
            call()
    assert list(model.state_dict()) == keys and torch.equal(logits(model), before)


def test_an_offloaded_model_is_refused(twins, tmp_path):
    places = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    places |= dict.fromkeys(["model.norm", "model.rotary_emb", "lm_head"], "cpu")
    with pytest.raises(ValueError, match=r"model\.layers\.1.* is offloaded"):
        twins().packed(device_map=places, offload_folder=tmp_path).dequantize()


def test_with_the_patch_off_it_is_not_implemented(twins, patches):
    model = twins().packed()
    patches(COMPAT_PATCHES_DISABLE="transformers.dequantize")
    with pytest.raises(NotImplementedError):
        model.dequantize()


def test_the_scales_of_an_activation_go_into_the_next_weight(tmp_path):
    pair, scales = write_twins(tmp_path, "awq", "gpt2"), (torch.rand(256) + 0.5).half()
    file, dense = tmp_path / "packed/model.safetensors", pair.dense()
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file({**tensors, "transformer.h.0.mlp.act.scales": scales}, file, {"format": "pt"})
    dense.transformer.h[0].mlp.c_proj.weight.data /= scales[:, None]
    model = pair.packed().dequantize()
    assert structure(model) == structure(dense)
    assert_same(logits(model), logits(dense))
