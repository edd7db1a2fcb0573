"""A downloaded folder reaches nothing outside itself, drives no terminal, and is refused in seconds past a limit."""

import json

import pytest
import transformers

from compat_patches.checkpoints import limits, patterns, tensor_files
from compat_patches.cli import main
from tests.patches.libraries import upstream
from tests.writers import auto_round, compressed_tensors, gptq

from .checkpoints import Checkpoint, make, make_with

SLOW = r"(.*)*(.*)*\.nowhere$"
ESCAPE = "\x1b]0;title\x07\x9b8m\u202e"


@pytest.fixture
def refused(capsys):
    """By `check` and by a load, whose words are returned."""

    def check_and_load(checkpoint, words):
        assert main(["check", str(checkpoint.folder)]) == 1
        printed = capsys.readouterr().out
        with pytest.raises((ValueError, OSError), match=words) as refusal:
            checkpoint.load()
        assert words in " ".join(printed.split())
        return printed + str(refusal.value)

    return check_and_load


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.3)


@pytest.mark.parametrize("way", ["../outside/", "{tmp}/outside/", "link/"])
@pytest.mark.parametrize("name", ["index", "index of another method", "transformers_weights", "model_file_base_name"])
def test_a_name_that_leads_out_of_the_folder(name, way, refused, tmp_path):
    checkpoint, way = make(tmp_path / "model", "gptq", num_hidden_layers=1), way.format(tmp=tmp_path)
    keys = checkpoint.tensors().keys()
    (tmp_path / "outside").mkdir()
    (checkpoint.folder / "link").symlink_to(tmp_path / "outside")
    (checkpoint.folder / "model.safetensors").rename(tmp_path / "outside/other.safetensors")
    with checkpoint.editing_config() as config:
        if name.startswith("index"):
            index = {"metadata": {}, "weight_map": dict.fromkeys(keys, f"{way}other.safetensors")}
            (checkpoint.folder / "model.safetensors.index.json").write_text(json.dumps(index))
            config["quantization_config"]["quant_method"] = "gptq" if name == "index" else "another"
        elif name == "transformers_weights":
            config[name] = f"{way}other.safetensors"
        else:
            config["quantization_config"][name] = f"{way}other"
    refused(checkpoint, "outside the model's folder")
    if name == "model_file_base_name":
        (checkpoint.folder / "quantize_config.json").write_text(json.dumps(config["quantization_config"]))
        with pytest.raises(ValueError, match="outside the model's folder"):
            upstream("auto_gptq").AutoGPTQForCausalLM.from_quantized(str(checkpoint.folder), device="cpu")


def test_files_that_are_links_load_as_in_the_hubs_cache(checkpoint, tmp_path):
    checkpoint.shard()
    for file in list(checkpoint.folder.iterdir()):
        file.rename(tmp_path / file.name)
        file.symlink_to(f"../{file.name}")
    checkpoint.check()


@pytest.mark.parametrize("place", ["setting", "tensor", "shard", "value"])
def test_control_characters_stay_text(place, refused, tmp_path):
    checkpoint = make(tmp_path, "gptq", num_hidden_layers=1)
    with checkpoint.editing_config() as config, checkpoint.editing_tensors() as tensors:
        config["quantization_config"]["meta"] = {"quantizer": [f"{ESCAPE}:1"]}
        if place == "tensor":
            tensors[f"{ESCAPE}.qweight"] = tensors["model.layers.0.mlp.up_proj.qweight"].clone()
        elif place != "shard":
            config["quantization_config"].update({ESCAPE: 1} if place == "setting" else {"sym": ESCAPE})
    if place == "shard":
        (tmp_path / "model.safetensors").unlink()
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {ESCAPE: "gone.safetensors"}}))
    assert refused(checkpoint, "x07").replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "writer",
    [
        gptq(dynamic={f"+:{SLOW}": {"bits": 8}}),
        gptq(dynamic={r"-:.*layers\.0\.mlp\.up" + "(|)" * 40 + "x": {}}),
        gptq(modules_to_not_convert=[".*" * 12 + "nowhere"]),
        auto_round()._replace(settings={**auto_round().settings, "extra_config": {f"layers{SLOW}": {"bits": 8}}}),
        compressed_tensors()._replace(settings={**compressed_tensors().settings, "ignore": [f"re:{SLOW}"]}),
    ],
)
def test_a_slow_pattern(writer, refused, impatient, tmp_path):
    refused(make_with(writer, tmp_path, num_hidden_layers=1), "too slow")


def test_a_slow_pattern_that_transformers_or_peft_would_run(checkpoint, impatient, monkeypatch):
    peft = upstream("peft")
    with pytest.raises(ValueError, match=r"target_modules .* too slow"):
        peft.get_peft_model(checkpoint.load(), peft.LoraConfig(target_modules=SLOW))
    with checkpoint.editing_config() as config:
        config["quantization_config"] = {"quant_method": "fbgemm_fp8", "modules_to_not_convert": [SLOW]}
    quantizer = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING.get("fbgemm_fp8") or pytest.skip("it is too old")
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)
    with pytest.raises(ValueError, match=r"modules_to_not_convert .* too slow"):
        checkpoint.load(torch_dtype="bfloat16")


def test_a_pattern_that_only_looks_slow_and_text_that_is_no_pattern(tmp_path):
    rules = {r"+:(\w+\.)*layers\.\d+\..*\.(down|none)_proj$": {"bits": 8}}
    make_with(gptq(eight_bits="down_proj", dynamic=rules, dataset=[SLOW]), tmp_path, num_hidden_layers=1).check()


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"vision_config": {"parts": [{"depth": 10**6}]}}, "vision_config.parts.0.depth is 1000000"),
        ({"num_local_experts": 10**6}, "num_local_experts is 1000000"),
        ({"num_hidden_layers": 1000, "n_routed_experts": 1000}, "experts in all layers"),
        ({"num_labels": 10**9}, "num_labels is"),
        ({"deep": json.loads("[" * 50 + "]" * 50)}, "nested too deeply"),
        ({"wide": [0] * (limits.MAX_VALUES + 1)}, "too large"),
    ],
)
def test_a_config_past_a_limit(values, words, refused, tmp_path):
    checkpoint = make(tmp_path, num_hidden_layers=1)
    with checkpoint.editing_config() as config:
        config.update(values)
    refused(checkpoint, words)


@pytest.mark.parametrize("file", ["config.json", "quantize_config.json", "model.safetensors.index.json"])
def test_json_that_is_too_deep_to_parse(file, refused, tmp_path):
    make(tmp_path, num_hidden_layers=1).shard()
    (tmp_path / file).write_text('{"quantization_config": ' + "[" * 100_000 + "]" * 100_000 + "}")
    refused(Checkpoint(tmp_path, None), "nested too deeply")


def test_a_huge_file_is_not_read_and_too_many_tensors_are_not_made(checkpoint, refused, monkeypatch):
    with monkeypatch.context() as during:
        during.setattr(tensor_files, "MAX_TENSORS_IN_A_FILE", 10)
        refused(checkpoint, "tensors, and the limit")
    with (checkpoint.folder / "quantize_config.json").open("wb") as file:
        file.truncate(1 << 32)
    refused(checkpoint, "too large")


def test_a_dense_config_has_no_limits_and_the_largest_models_are_far_from_them(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 5000}))
    assert transformers.AutoConfig.from_pretrained(tmp_path).num_hidden_layers == 5000
    kimi_k2 = {"text_config": {"num_hidden_layers": 61 * 4, "n_routed_experts": 384 * 4, "max_window_layers": 10**6}}
    assert not list(limits.faults_of_counts(kimi_k2))
