"""`compat-patches check` says what a load then does."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from compat_patches.cli import main
from compat_patches.engine.settings import active
from compat_patches.kernels import choose_kernel, triton
from compat_patches.layers.binding import BINDING
from compat_patches.passes import memory
from compat_patches.patches.probes.tiny import tiny_model
from tests.writers import compressed_tensors, fp8, gptq, mixture, modelopt_nvfp4

from .checkpoints import make_with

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
    assert not report["weight_only"] and report["generate"].startswith("fast") == torch.cuda.is_available()
    assert ("Triton kernels run" in report["kernels"][0]) == torch.cuda.is_available()
    assert main(["check", str(tmp_path)]) == 0
    assert "12 of 4 bits, groups of 32" in capsys.readouterr().out


KERNELS = {
    "our Triton kernels run": ("TritonKernel", "PaddedKernel", "SortedKernel"),
    "torch's 4-bit operators": ("BagKernel", "Int4Kernel"),
    "plain torch runs": ("ReferenceKernel",),
}


@pytest.mark.parametrize("writer", [compressed_tensors(eight_bits="o_proj"), fp8()], ids=["int", "fp8"])
def test_the_kernels_and_the_memory_are_those_of_a_load(writer, check, tmp_path, monkeypatch):
    monkeypatch.setattr(active, "kernels", "auto")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(triton, "gpu_info", triton.gpu_info.__wrapped__)
    choose_kernel.cache_clear()
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "tie_word_embeddings": True}
    checkpoint = make_with(writer, tmp_path, **sizes)
    report, model = check(tmp_path), checkpoint.check()
    ran = Counter(type(vars(m)[BINDING].kernel(model.dtype)).__name__ for m in model.modules() if BINDING in vars(m))
    choose_kernel.cache_clear()
    for words, classes in KERNELS.items():
        lines, count = (
            [line for line in report["kernels"] if line.startswith(words)],
            sum(map(ran.__getitem__, classes)),
        )
        assert len(lines) == bool(count) and (count in (0, 7) or lines[0].endswith(f"({count} of 7)"))
    assert report["memory_bytes"] == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def test_it_says_what_runs_weight_only(tmp_path, capsys):
    make_with(mixture(fp8(), modelopt_nvfp4(), "mlp"), tmp_path, num_hidden_layers=1)
    assert main(["check", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert "4 of FP8, blocks of 32 outputs by 32 inputs" in out and "3 of NVFP4, groups of 16" in out
    assert "weight-only" in out


@pytest.mark.parametrize("has_config", [True, False])
def test_gguf_is_left_to_transformers(has_config, check, tmp_path):
    (tmp_path / "model-Q8_0.gguf").write_bytes(b"GGUF")
    if has_config:
        tiny_model().config.save_pretrained(tmp_path)
    for name in (tmp_path, tmp_path / "model-Q8_0.gguf"):
        report = check(name)
        assert report["will_load"] and "gguf_file='model-Q8_0.gguf'" in report["loader_reason"]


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


def test_a_gpu_that_cannot_start(check, tmp_path, monkeypatch):
    def fail(index):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    make_with(gptq(), tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", fail)
    report = check(tmp_path)
    assert report["will_load"] and "too old" in report["unchecked"][0]


@pytest.mark.parametrize(("is_integrated", "free"), [(False, 1000), (True, 5000)])
def test_a_gpu_that_shares_the_hosts_memory_may_use_the_page_cache(is_integrated, free, monkeypatch, tmp_path):
    (tmp_path / "memory.stat").write_text("anon 2000\nfile 4000\n")
    (tmp_path / "memory.max").write_text("7000\n")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    answers = {"mem_get_info": (1000, 9000), "memory_reserved": 0, "memory_allocated": 0}
    for name, answer in {**answers, "get_device_properties": SimpleNamespace(is_integrated=is_integrated)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    assert memory.free_bytes(torch.device("cuda", 0)) == free
