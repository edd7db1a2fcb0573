"""A setting is applied, refused by name, or left to transformers. Values are checked as well as shapes."""

import json

import pytest
import torch

from compat_patches.checkpoints.dialects import DIALECTS
from compat_patches.patches._shared.hub import source_for
from compat_patches.patches.probes.tiny import tiny_model
from compat_patches.patches.transformers.loading.found import find_packed
from tests.writers import auto_round, compressed_tensors, gptq, hqq

from .checkpoints import make, make_with

LAYER = "model.layers.0.mlp.up_proj"
GROUP = "config_groups.group_0"
WRITERS = {"gptq": gptq(), "auto-round": auto_round(), "compressed-tensors": compressed_tensors(), "hqq": hqq()}


def transform(location):
    return {"config_groups": {"R": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}}}


def changed(folder, method, path, value):
    checkpoint = make_with(WRITERS[method], folder, num_hidden_layers=1)
    with checkpoint.editing_config() as config:
        *within, key = path.split(".")
        settings = config["quantization_config"]
        for part in within:
            settings = settings[part]
        settings[key] = value
    return checkpoint


@pytest.mark.parametrize(
    ("method", "path", "value"),
    [
        ("gptq", "rotation", "hadamard"),
        ("gptq", "adapter", {"name": "lora", "rank": 8}),
        ("gptq", "dynamic", {"+:.*up_proj": {"rotation": "random"}}),
        ("gptq", "dynamic", {"+:(": {"bits": 8}}),
        ("gptq", "bits", 4.0),
        ("gptq", "sym", "yes"),
        ("gptq", "pack_dtype", "int16"),
        ("auto-round", "extra_config", {LAYER: {"super_bits": 6}}),
        ("compressed-tensors", "transform_config", transform("input")),
        ("compressed-tensors", f"{GROUP}.weights.group_size", 0),
        ("compressed-tensors", f"{GROUP}.weights.new_idea", 1),
        ("hqq", "quant_config.weight_quant_params.axis", 2),
        *((method, "new_idea", True) for method in WRITERS),
    ],
)
def test_a_setting_is_refused_with_its_name_and_file(method, path, value, tmp_path):
    checkpoint = changed(tmp_path, method, path, value)
    if path == "pack_dtype":
        with checkpoint.editing_tensors() as tensors:
            tensors[f"{LAYER}.qweight"] = tensors[f"{LAYER}.qweight"].T.contiguous().view(torch.int16).T.contiguous()
    with pytest.raises(ValueError, match=rf"{path}\S* is .* in config\.json"):
        checkpoint.load()


def test_a_transform_that_is_already_in_the_weights_loads(tmp_path):
    changed(tmp_path, "compressed-tensors", "transform_config", transform("weight_output")).check()


@pytest.mark.parametrize(
    ("method", "path", "value", "reason"),
    [
        ("compressed-tensors", "format", "mxfp6-pack-quantized", "mxfp6"),
        ("auto-round", "data_type", "mx_fp", "not integers"),
        ("auto-round", "act_bits", 8, "activations"),
        ("gptq", "quant_method", "bitsandbytes", "bitsandbytes"),
    ],
)
def test_another_kind_of_model_is_left_to_transformers(method, path, value, reason, tmp_path):
    assert reason in find_packed(source_for(changed(tmp_path, method, path, value).folder, {})).reason


@pytest.mark.parametrize("asked", [{"run_compressed": False}, {"dequantize": True}])
def test_a_caller_who_asks_for_dense_weights_gets_them(asked, tmp_path):
    checkpoint = make_with(compressed_tensors(), tmp_path, "qwen2_moe", num_hidden_layers=1)
    model = checkpoint.check(quantization_config={"quant_method": "compressed-tensors", **asked})
    assert model.state_dict().keys() == tiny_model("qwen2_moe", num_hidden_layers=1).state_dict().keys()
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("writer", ["compressed-tensors", "hqq"])
@pytest.mark.parametrize("stale", [gptq(8).settings, {"bits": 8, "group_size": 128, "desc_act": True}])
def test_the_settings_file_of_another_method_is_passed_over(writer, stale, tmp_path):
    checkpoint = make_with(WRITERS[writer], tmp_path, num_hidden_layers=1)
    (tmp_path / "quantize_config.json").write_text(json.dumps(stale))
    checkpoint.check()


@pytest.mark.parametrize("offset", [0, 1])
def test_the_zero_points_tell_whether_a_file_that_says_gptq_v2_is_stale(offset, tmp_path):
    checkpoint = make_with(gptq(offset=offset), tmp_path, num_hidden_layers=1)
    (tmp_path / "quantize_config.json").write_text(json.dumps(gptq(checkpoint_format="gptq_v2").settings))
    checkpoint.check()


def test_files_that_contradict_each_other(tmp_path):
    checkpoint = changed(tmp_path, "gptq", "checkpoint_format", "gptq")
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "format": "gptq_v2"}))
    with pytest.raises(ValueError, match=r"'gptq' in config\.json, but format is 'gptq_v2' in quantize_config\.json"):
        checkpoint.load()


def test_null_settings(tmp_path):
    checkpoint = make_with(gptq(), tmp_path, num_hidden_layers=1)
    with checkpoint.editing_config() as config:
        settings, config["quantization_config"] = config["quantization_config"], None
    with pytest.raises(ValueError, match=r"quantization_config is null or missing in config\.json"):
        checkpoint.load()
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    checkpoint.check()


@pytest.mark.parametrize("method", WRITERS)
@pytest.mark.parametrize("damage", ["NaN", "all zeros", "missing"])
def test_bad_scales(method, damage, tmp_path):
    checkpoint = make_with(WRITERS[method], tmp_path, num_hidden_layers=1)
    key = f"{LAYER}.{DIALECTS[method].tensor_names['scales']}"
    with checkpoint.editing_tensors() as tensors:
        scales = tensors.pop(key)
        if damage != "missing":
            tensors[key] = scales.index_fill(0, torch.tensor(1), torch.nan) if damage == "NaN" else scales * 0
    with pytest.raises(ValueError, match=f"{key} .*{damage}"):
        checkpoint.load()


@pytest.mark.parametrize("damage", ["all zeros", "missing"])
def test_act_order_without_its_order(damage, tmp_path):
    checkpoint = changed(tmp_path, "gptq", "desc_act", True)
    with checkpoint.editing_tensors() as tensors:
        tensors[f"{LAYER}.g_idx"].zero_() if damage == "all zeros" else tensors.pop(f"{LAYER}.g_idx")
    with pytest.raises(ValueError, match=f"{LAYER}.g_idx .*{damage}"):
        checkpoint.load()


@pytest.mark.parametrize("damage", ["model.norm.weight", f"{LAYER}.qzeros", "rotation"])
def test_from_quantized_refuses_the_same(method, damage, tmp_path):
    checkpoint = make(tmp_path, method, num_hidden_layers=1)
    with checkpoint.editing_tensors() as tensors, checkpoint.editing_config() as config:
        tensors.pop(damage) if damage in tensors else config["quantization_config"].update({damage: "hadamard"})
    with pytest.raises(ValueError, match=damage):
        checkpoint.from_quantized(method)


def test_auto_gptq_reads_symmetric_zero_points_that_are_stored_as_they_are(tmp_path):
    checkpoint = make_with(gptq(sym=True, offset=0), tmp_path, num_hidden_layers=1)
    checkpoint.check(checkpoint.from_quantized("gptq").model)
