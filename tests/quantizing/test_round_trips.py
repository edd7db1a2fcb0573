"""Quantize, save, load and generate through each library's own API. `test_probes` shows each fault with its fix off."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from compat_patches.patches.probes.tiny import TOKENS, assert_logits, logits, save_tiny_model, tiny_model

from .libraries import DEVICE, oracle_logits

FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "mixtral": {},
    "qwen2_moe": {},
    "qwen3_moe": {},
}


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize("family", FAMILIES)
def test_what_is_saved_is_near_the_original_and_loads_exactly(library, family, tmp_path):
    if family not in transformers.CONFIG_MAPPING or (library.name, family) == ("awq", "qwen2_moe"):
        pytest.skip(f"no {family} here")
    source, saved = save_tiny_model(family, num_hidden_layers=1, rope_theta=5e5, **FAMILIES[family]), tmp_path / "saved"
    untouched, model = files_in(source), library.open(source)
    original = logits(model.model)
    library.quantize(model).save_quantized(str(saved))
    assert files_in(source) == untouched

    dense, (file,) = load_file(Path(source, "model.safetensors")), saved.glob("*.safetensors")
    projections = {
        key[: -len("weight")] for key in dense if key.endswith(("_proj.weight", *(f"w{n}.weight" for n in "123")))
    }
    assert {key[: -len("qweight")] for key in load_file(file) if key.endswith("qweight")} == projections
    assert json.loads((saved / "config.json").read_bytes())["rope_theta"] == 5e5  # the only name that 4 reads

    expected = oracle_logits(saved, tmp_path / "unpacked")
    assert_logits(expected, original, "the checkpoint", limit=0.3)
    loaded = library.load(saved)
    assert_logits(logits(loaded.model), expected, "from_quantized's model")
    assert loaded.generate(input_ids=TOKENS.to(DEVICE), min_new_tokens=2, max_new_tokens=2).shape == (2, 26)
    plain = transformers.AutoModelForCausalLM.from_pretrained(saved, torch_dtype="auto", device_map=DEVICE)
    assert_logits(logits(plain), expected, "from_pretrained's model")


def test_an_expert_without_calibration_tokens_keeps_its_weights(library, tmp_path):
    source = save_tiny_model("mixtral", num_hidden_layers=1, num_local_experts=8, num_experts=8)
    library.quantize(library.open(source), torch.full_like(TOKENS, 5)).save_quantized(str(tmp_path / "saved"))
    assert oracle_logits(tmp_path / "saved", tmp_path / "unpacked").isfinite().all()
    original, rounded = (load_file(Path(folder, "model.safetensors")) for folder in (source, tmp_path / "unpacked"))
    keys = [key for key in original if ".experts." in key]
    assert len(keys) == 24
    for key in keys:  # AWQ rescales rows and columns, and keeps the signs of all but the smallest weights
        assert (rounded[key].sign() == original[key].sign()).float().mean() > 0.7, key


def test_dense_models_are_bit_identical_after_a_quantization(library, tmp_path):
    source = save_tiny_model("mixtral", num_hidden_layers=1)

    def observe():
        models = [tiny_model("mixtral"), transformers.AutoModelForCausalLM.from_pretrained(source)]
        return [(list(model.state_dict()), logits(model).tolist()) for model in models]

    before = observe()
    library.quantize(library.open(source)).save_quantized(str(tmp_path / "saved"))
    library.load(tmp_path / "saved")
    assert observe() == before
