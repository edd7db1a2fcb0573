"""AutoAWQ's own script on LLaVA and Qwen2-VL. Their processors need an imaging library, and are left out."""

import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from compat_patches.patches.probes.tiny import ROUNDING_NOISE, assert_logits, logits, tiny_model
from compat_patches.patches.probes.tiny_vision import tiny_llava, write_llava_checkpoint

from .libraries import Awq


@pytest.fixture
def library(quick, monkeypatch):
    awq = Awq()
    if not hasattr(tiny_llava(), "lm_head"):
        pytest.skip("this transformers has the layout that AutoAWQ expects")
    monkeypatch.setattr(
        sys.modules["awq.models.base"], "AutoProcessor", SimpleNamespace(from_pretrained=lambda _: None)
    )
    return awq


def tiny_qwen2_vl():
    sizes = {key: value for key, value in vars(tiny_model().config).items() if type(value) is int}
    text = {**sizes, "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen2VLForConditionalGeneration(config).eval()


@pytest.mark.parametrize("build", [tiny_llava, tiny_qwen2_vl])
def test_quantize_save_and_load(library, build, tmp_path):
    dense = build()
    dense.save_pretrained(tmp_path / "dense")
    model = library.quantize(library.open(tmp_path / "dense"))
    assert_logits(logits(model.model), logits(dense), "the quantized model", ROUNDING_NOISE)
    model.save_quantized(str(tmp_path / "packed"))
    loaded = library.load(tmp_path / "packed")
    assert loaded.model.model.language_model.layers[1].mlp.up_proj.qweight.dtype == torch.int32
    assert_logits(logits(loaded.model), logits(model.model), "the loaded model")


def test_a_moved_decoder_is_found_for_any_family(library):
    family, model = sys.modules["awq.models.phi3_v"].Phi3VAWQForCausalLM, tiny_llava()
    family.move_embed(model, "meta")
    assert family.get_model_layers(model) is model.model.language_model.layers
    assert model.get_input_embeddings().weight.is_meta


def test_a_kernel_that_cannot_be_had_is_refused_by_name(library, tmp_path):
    write_llava_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="use_exllama_v2 is not supported"):
        library.auto.from_quantized(str(tmp_path), fuse_layers=False, use_exllama_v2=True)
