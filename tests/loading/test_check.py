"""`compat-patches check` says what a load then does."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers

from compat_patches.cli import main
from compat_patches.patches.probes.tiny import tiny_model
from tests.processes import in_fresh_process
from tests.writers import compressed_tensors, gptq

from .checkpoints import make_with
from .hub import serving

LAYER = "model.layers.0.mlp.up_proj"


@pytest.fixture
def check(capsys):
    def run(folder):
        capsys.readouterr()
        code, report = main(["check", str(folder), "--json"]), json.loads(capsys.readouterr().out)
        assert code == bool(report["faults"]) != report["will_load"]
        return report

    return run


def test_a_sound_model(check, tmp_path, capsys):
    checkpoint = make_with(compressed_tensors(eight_bits="down_proj"), tmp_path)
    report = check(tmp_path)
    assert (report["format"], report["loader"]) == ("compressed-tensors (pack-quantized)", "compat_patches")
    assert report["layers"] == [
        {"bits": 4, "group_size": 32, "act_order": False, "count": 12},
        {"bits": 8, "group_size": -1, "act_order": False, "count": 2},
    ]
    assert report["weight_bytes"] == sum(tensor.nbytes for tensor in checkpoint.check().state_dict().values())
    assert ("Triton kernels run" in report["kernels"][0]) == torch.cuda.is_available()
    assert main(["check", str(tmp_path)]) == 0
    assert "12 of 4 bits, groups of 32" in capsys.readouterr().out


def test_every_fault_is_listed_and_the_load_stops_at_the_first(check, tmp_path):
    checkpoint = make_with(gptq(), tmp_path)
    damaged = [f"{LAYER}.scales", "model.layers.1.mlp.up_proj.qzeros", "lm_head.weight", "model.norm.weight"]
    with checkpoint.editing_tensors() as tensors:
        tensors[damaged[0]][0, 0], tensors[damaged[2]] = torch.nan, tensors[damaged[2]][:5]
        del tensors[damaged[1]], tensors[damaged[3]]
    faults = check(tmp_path)["faults"]
    assert len(faults) == 4 and all(key in fault for key, fault in zip(damaged, faults))
    with pytest.raises(ValueError) as refusal:
        checkpoint.load()
    assert faults[0] in str(refusal.value)


def test_a_bad_setting_is_named_beside_a_bad_file(check, tmp_path):
    make_with(gptq(rotation="random"), tmp_path, num_hidden_layers=1)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    pointer, setting = check(tmp_path)["faults"]
    assert "model.safetensors is a Git LFS pointer" in pointer and "rotation is 'random'" in setting


def test_dense_experts_beside_packed_attention(check, tmp_path):
    make_with(gptq(), tmp_path, "mixtral", ignore="experts", num_hidden_layers=1).check()
    assert check(tmp_path)["will_load"]


def test_what_is_not_ours(check, tmp_path):
    assert "has no config.json" in check(tmp_path)["faults"][0]
    tiny_model().save_pretrained(tmp_path)
    report = check(tmp_path)
    assert (report["format"], report["loader"], report["will_load"]) == ("dense", "transformers", True)


def check_then_mend_the_cache():
    assert main(["check", "someone/model", "--json"]) == 0
    cache = Path(os.environ["HF_HOME"])
    assert not list(cache.rglob("*.safetensors"))
    load = transformers.AutoModelForCausalLM.from_pretrained
    load("someone/model")
    next(cache.rglob("model-00001*.safetensors")).write_bytes(b"cut short")
    with pytest.raises(OSError, match="truncated"):
        load("someone/model")
    load("someone/model", force_download=True)


@pytest.mark.slow
def test_on_the_hub_check_reads_headers_and_force_download_mends_a_file(tmp_path):
    checkpoint = make_with(compressed_tensors(), tmp_path / "model")
    checkpoint.shard()
    with serving(checkpoint.folder) as (variables, downloads):
        report = json.loads(in_fresh_process(check_then_mend_the_cache, **variables).stdout)
    assert report["layers"][0]["count"] == 14 and "headers" in report["unchecked"][0]
    assert [count for file, count in downloads.items() if file.endswith(".safetensors")] == [2, 2]
