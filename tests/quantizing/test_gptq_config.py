"""Quantizing a dense model in `from_pretrained`, checked against an independent reading of what is then saved."""

import json
import re
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from compat_patches.engine import messages
from compat_patches.engine.settings import active
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.patches.probes.gptq_config import TEXTS, quantized
from compat_patches.patches.probes.tiny import (
    TOKENS,
    assert_logits,
    logits,
    save_tiny_model,
    tiny_model,
    tiny_tokenizer,
)
from compat_patches.patches.transformers.quantizing.blocks import find_blocks
from compat_patches.patches.transformers.quantizing.quantizer import SolverQuantizer
from compat_patches.patches.transformers.quantizing.replay import Replay
from compat_patches.quantizing import stages
from tests.patches.libraries import upstream
from tests.processes import ROOT

from .libraries import dense_tensors, oracle_logits

pytestmark = pytest.mark.usefixtures("quick")

AUTO = transformers.AutoModelForCausalLM
MIXED_ATTENTION = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "gemma3_text": MIXED_ATTENTION,
    "gemma4_text": {
        **MIXED_ATTENTION,
        "layer_types": 2 * MIXED_ATTENTION["layer_types"],
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 128,
        "hidden_size_per_layer_input": 32,
    },
    "glm4": {},
    "qwen3_5_text": LINEAR_ATTENTION,
    "mixtral": {},
    "qwen2_moe": {},
}


@pytest.fixture(params=FAMILIES)
def family(request):
    if request.param not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {request.param}")
    return request.param


@pytest.fixture
def check(tmp_path):
    """The model, and its checkpoint once loaded again, give the logits of that checkpoint unpacked."""

    def run(model):
        model.save_pretrained(tmp_path / "packed")
        expected = oracle_logits(tmp_path / "packed", tmp_path / "unpacked")
        assert_logits(logits(model), expected, "the model")
        assert_logits(logits(AUTO.from_pretrained(tmp_path / "packed", device_map="cpu")), expected, "its checkpoint")
        return expected

    return run


def dense_logits(folder):
    return logits(AUTO.from_pretrained(folder, torch_dtype=torch.float32))


def mean_error(got, expected):
    return float((got - expected).norm() / expected.norm())


def test_every_matrix_of_a_block_but_the_router_is_packed(family, check, tmp_path):
    folder = save_tiny_model(family, **FAMILIES[family])
    assert mean_error(check(quantized(folder, bits=8)), dense_logits(folder)) < 0.04
    tensors = load_file(tmp_path / "packed/model.safetensors")
    in_blocks = {key: tensor for key, tensor in tensors.items() if ".0." in key or ".1." in key}
    dense = {key.split(".")[-2] for key, tensor in in_blocks.items() if key.endswith(".weight") and tensor.dim() > 1}
    assert dense <= {"gate", "shared_expert_gate", "conv1d"}


STORED_OTHERWISE = {
    "sarvam_moe": {"n_group": 1, "topk_group": 1},  # q, k and v are one tensor in its files
    # One class of its linear layers multiplies block by block, and its files have both `ffn` and `hc_ffn`.
    "deepseek_v4": {"q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "index_n_heads": 2, "index_head_dim": 32},
}


@pytest.mark.parametrize("name", STORED_OTHERWISE)
def test_a_family_whose_files_differ_from_its_modules(name, tmp_path):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    folder = save_tiny_model(name, **STORED_OTHERWISE[name])
    model = quantized(folder, {"torch_dtype": torch.float32}, bits=8)  # DeepSeek V4 does not run in float16
    assert mean_error(logits(model), dense_logits(folder)) < 0.08
    model.save_pretrained(tmp_path)
    assert_logits(logits(AUTO.from_pretrained(tmp_path, torch_dtype=torch.float32)), logits(model), "its checkpoint")


def test_layers_that_share_a_weight_are_refused_before_the_work():
    model = tiny_model()
    first, second = (block.mlp.up_proj for block in model.model.layers)
    second.weight = first.weight
    with pytest.raises(ValueError, match=r"layers.1.mlp.up_proj: it shares its weight with model.layers.0.mlp.up_proj"):
        find_blocks(model)


def test_each_block_is_calibrated_on_what_the_model_gives_it(family):
    model, outputs = tiny_model(family, **FAMILIES[family]), []
    blocks = model.transformer.h if family == "gpt2" else model.model.layers
    for block in blocks:
        block.register_forward_hook(lambda _, __, out: outputs.append(out[0] if isinstance(out, tuple) else out))
    with torch.no_grad():
        model(TOKENS, use_cache=False)
        expected, replay = list(outputs), Replay(model, blocks, {"input_ids": TOKENS})
        for output in expected:
            replay.advance(replay.arguments(torch.device("cpu")))
            assert torch.equal(outputs[-1], output)


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 3, "desc_act": True},
        {"bits": 4, "sym": False, "group_size": -1, "true_sequential": False},
        {"bits": 4, "sym": False, "group_size": 48, "batch_size": 2, "dataset": [TEXTS[0], TEXTS[1][:9]]},
        {"bits": 8, "group_size": 128, "dataset": [{"input_ids": TOKENS}]},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_widths_need_be_no_multiple_of_anything(settings, check):
    folder = save_tiny_model(hidden_size=72, intermediate_size=101, head_dim=36, num_hidden_layers=1)
    model = quantized(folder, **settings)
    assert sum(isinstance(module, QuantizedLinear) for module in model.modules()) == 7
    assert mean_error(check(model), dense_logits(folder)) < 4 * 2.0 ** -settings["bits"]


def test_it_beats_rounding_to_nearest():
    """From one token, the solver learns next to nothing."""
    folder = save_tiny_model()
    calibrated, blind = (quantized(folder, **s) for s in ({}, {"dataset": ["~"], "damp_percent": 0.99}))
    assert mean_error(logits(calibrated), dense_logits(folder)) < 0.7 * mean_error(logits(blind), dense_logits(folder))


@pytest.mark.parametrize("packing", ["gptq", "gptq_v2"])
def test_a_zero_point_is_0_only_where_every_library_reads_it_alike(packing, check, tmp_path):
    model = tiny_model(num_hidden_layers=1)
    weight = model.model.layers[0].mlp.up_proj.weight.data
    weight[::3] = weight[::3].abs() + 0.05
    model.save_pretrained(tmp_path / "dense")
    packed = quantized(tmp_path / "dense", sym=False, checkpoint_format=packing)
    layer = packed.model.layers[0].mlp.up_proj
    assert (layer.layout.unpack_zeros(layer.qzeros) == 0).any() == (packing == "gptq_v2")
    check(packed)
    assert mean_error(dense_tensors(tmp_path / "packed")[0]["model.layers.0.mlp.up_proj.weight"], weight) < 0.12


def test_an_idle_expert_is_rounded_and_the_budget_changes_nothing(monkeypatch):
    folder = save_tiny_model("mixtral", num_hidden_layers=1)
    at_once = quantized(folder, bits=8, dataset=["a"])
    monkeypatch.setattr(stages, "_HESSIAN_BUDGET", 1)
    assert torch.equal(logits(quantized(folder, bits=8, dataset=["a"])), logits(at_once))
    assert mean_error(logits(at_once), dense_logits(folder)) < 0.04


@pytest.mark.parametrize(
    ("rest", "offloaded"), [("cpu", "disk"), pytest.param(0, "cpu", marks=pytest.mark.gpu)], ids=["disk", "cpu"]
)
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_an_offloaded_model(name, rest, offloaded, check, tmp_path):
    folder = save_tiny_model(name, tie_word_embeddings=True)
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head"), rest)
    places.update(dict.fromkeys(("model.layers.1", "model.norm"), offloaded))
    model = quantized(folder, {"device_map": places, "offload_folder": tmp_path / "offload"}, bits=8)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.layers[1].self_attn.q_proj.qweight.is_meta == (offloaded == "cpu")
    assert mean_error(check(model), dense_logits(folder)) < 0.04


def test_the_listed_layers_alone_are_packed_and_progress_is_shown(check, tmp_path, capsys):
    model = quantized(save_tiny_model(), modules_in_block_to_quantize=[["mlp.up_proj"], ["mlp.down_proj"]])
    assert "Quantizing model.layers" in capsys.readouterr().err
    check(model)
    saved = json.loads((tmp_path / "packed/config.json").read_bytes())["quantization_config"]
    assert saved["modules_in_block_to_quantize"] == [["mlp.up_proj", "mlp.down_proj"]] and not saved.get("dataset")
    assert type(model.model.layers[0].mlp.gate_proj) is torch.nn.Linear


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dataset": None}, "`dataset` of GPTQConfig is missing"),
        ({"dataset": ["a", ""]}, "example 1 has no tokens"),
        ({"dataset": [[1, 2]]}, "example 0 is neither"),
        ({"tokenizer": None}, "tokenizer|no tokens"),
        ({"block_name_to_quantize": "model.h"}, "block_name_to_quantize='model.h'"),
        ({"modules_in_block_to_quantize": [["mlp.fc1"]]}, "names mlp.fc1"),
        ({"backend": "marlin"}, "backend='marlin'"),
        ({"checkpoint_format": "marlin"}, "format 'marlin'"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, cause):
    if not hasattr(transformers.GPTQConfig(4), "backend") and settings.keys() & {"backend", "checkpoint_format"}:
        pytest.skip("this GPTQConfig has no such setting")
    with pytest.raises(ValueError, match=cause):
        quantized(save_tiny_model(num_hidden_layers=1), **settings)


def test_a_group_size_that_other_loaders_refuse_gets_a_warning(monkeypatch):
    monkeypatch.setattr(messages, "_warned", set())
    with pytest.warns(RuntimeWarning, match=r"128 does not divide the 64 inputs of model.layers.0.*64 divides every"):
        quantized(save_tiny_model(num_hidden_layers=1), group_size=128)


def test_activations_that_overflow_name_their_layer(tmp_path):
    model = tiny_model()
    model.model.layers[0].post_attention_layernorm.weight.data.fill_(3000)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"model\.layers\.\d\.\w+\.\w+_proj: its calibration inputs hold NaN or inf"):
        quantized(tmp_path)


def test_an_encoder_is_quantized_if_it_is_named(tmp_path):
    config = transformers.T5Config(vocab_size=128, d_model=64, d_kv=32, d_ff=64, num_layers=2, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)

    def load(**settings):
        request = transformers.GPTQConfig(8, dataset=[{"input_ids": TOKENS}], group_size=32, **settings)
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, quantization_config=request)

    with pytest.raises(ValueError, match="not a decoder"):
        load()
    assert isinstance(
        load(block_name_to_quantize="encoder.block").encoder.block[1].layer[1].DenseReluDense.wo, QuantizedLinear
    )


def test_it_needs_none_of_the_other_libraries(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("auto_gptq.")] + ["auto_gptq", "optimum", "gptqmodel"]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(active, "kernels", "upstream")
    assert isinstance(quantized(save_tiny_model(num_hidden_layers=1)).hf_quantizer, SolverQuantizer)


@pytest.mark.parametrize(("kernels", "quantizer"), [("auto", "SolverQuantizer"), ("upstream", "GptqHfQuantizer")])
def test_gptqmodel_gets_the_job_only_when_it_is_asked_for(kernels, quantizer, monkeypatch):
    upstream("gptqmodel")
    monkeypatch.setattr(active, "kernels", kernels)
    request = transformers.GPTQConfig(4, dataset=TEXTS)
    assert type(transformers.quantizers.AutoHfQuantizer.from_config(request, pre_quantized=False)).__name__ == quantizer


def test_the_manuals_recipe_saves_a_model_with_its_tokenizer(monkeypatch, tmp_path):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/quantizing.md").read_text("utf-8"), re.DOTALL)
    folder = save_tiny_model()
    tiny_tokenizer().save_pretrained(folder)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "calibration.txt").write_text("".join(TEXTS))
    exec(re.sub(r'(?m)(?<=^name = )".*"', repr(folder), script), {})
    generate = transformers.pipeline("text-generation", "smol-4bit", device="cpu")
    assert isinstance(generate.model.model.layers[0].mlp.up_proj, QuantizedLinear)
    assert mean_error(logits(generate.model), dense_logits(folder)) < 0.25
