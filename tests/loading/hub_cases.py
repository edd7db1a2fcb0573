"""The cases of test_hub.py. Each takes the Hub, and a folder whose name is also its repository's."""

import json
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.utils import _http

import compat_patches
from compat_patches.patches.probes.tiny import logits, tiny_model
from compat_patches.patches.transformers.loading.inspection import inspect_model
from tests.writers import compressed_tensors, gptq, modelopt_nvfp4

from .checkpoints import Checkpoint, make, make_with

_http.time = SimpleNamespace(**{**vars(time), "sleep": lambda seconds: None})  # between two tries
CLASSES = (transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM)


def _publish(hub, checkpoint, suffix=""):
    hub.repositories[name := f"someone/{checkpoint.folder.name}{suffix}"] = [checkpoint.folder]
    return Checkpoint(name, checkpoint.expected)


def _v2_in_a_file_of_its_own(folder):
    checkpoint = make_with(writer := gptq(offset=0), folder, num_hidden_layers=1)
    (folder / "quantize_config.json").write_text(json.dumps({**writer.settings, "checkpoint_format": "gptq_v2"}))
    return checkpoint


def _faults(published):
    return inspect_model(published.folder, None, False).faults


def an_error_is_not_a_missing_file(hub, folder):
    checkpoint = _v2_in_a_file_of_its_own(folder)
    checkpoint.shard()
    for file in ("quantize_config.json", "model.safetensors.index.json", "model-00002-of-00002.safetensors"):
        hub.failing, published = {file}, _publish(hub, checkpoint, file[-9:])
        with pytest.raises(OSError, match=f"Cannot get {file} .*503"):
            published.load()
        hub.failing = set()
        published.check()
    hub.failing = {"quantize_config.json"}
    with pytest.raises(OSError, match=r"quantize_config\.json"):
        import auto_gptq

        auto_gptq.AutoGPTQForCausalLM.from_quantized(_publish(hub, checkpoint, "-own").folder, device="cpu")


def offline_a_file_that_is_not_cached_is_missed_only_if_it_matters(hub, folder):
    for checkpoint in (make(folder / "awq"), make(folder / "gptq", "gptq"), _v2_in_a_file_of_its_own(folder / "v2")):
        checkpoint.shard()
        published = _publish(hub, checkpoint)
        huggingface_hub.snapshot_download(published.folder, ignore_patterns="quantize_config.json")
        if checkpoint.folder.name != "v2":
            published.check(local_files_only=True)
    with pytest.raises(OSError, match=r"Cannot get quantize_config\.json"):
        published.load(local_files_only=True)


def a_cached_model_loads_and_passes_while_the_hub_is_down(hub, folder):
    published = _publish(hub, _v2_in_a_file_of_its_own(folder))
    published.check()
    hub.failing = {"*"}
    published.check()
    assert _faults(published) == []


def a_push_during_the_download_changes_nothing(hub, folder):
    first, second = make(folder / "first"), make(folder / "second", initializer_range=0.2)
    first.shard(), second.shard()
    for kind in CLASSES:
        for file in ("config.json", "model-00001-of-00002.safetensors"):
            published, hub.pushes = _publish(hub, first, kind.__name__ + file[:5]), {file: second.folder}
            model = kind.from_pretrained(published.folder)
            assert not hub.pushes
            (first if model.config.initializer_range == 0.1 else second).check(model)


def a_push_between_the_two_requests_for_the_config_changes_nothing(hub, folder):
    """The two configs are equally long, or the Hub's client would notice."""
    first, second = make(folder / "first"), make(folder / "second", initializer_range=0.2, hidden_act="relu")
    for kind in CLASSES:
        published, hub.early_pushes = _publish(hub, first, kind.__name__), {"config.json": second.folder}
        first.check(kind.from_pretrained(published.folder))
        assert not hub.early_pushes
        first.check(kind.from_pretrained(published.folder, revision="1" * 40, local_files_only=True))


def a_dense_load_makes_no_more_requests(hub, folder):
    tiny_model().save_pretrained(folder)
    for kind in CLASSES:
        counts = []
        for switch in (compat_patches.undo, compat_patches.apply):
            switch(), hub.requests.clear()
            name = _publish(hub, Checkpoint(folder, None), kind.__name__ + switch.__name__).folder
            for _ in ("downloaded", "cached"):
                assert torch.equal(logits(kind.from_pretrained(name)), logits(tiny_model()))
            counts.append(list(hub.requests))
        assert len(counts[1]) <= len(counts[0]), counts


def settings_and_weights_under_other_names(hub, folder):
    for name in ("model", "gptq_model-4bit-32g", "any"):
        checkpoint = make(folder / name, "gptq")
        (checkpoint.folder / "model.safetensors").rename(checkpoint.folder / f"{name}.safetensors")
        with checkpoint.editing_config() as config:
            (checkpoint.folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
        assert _faults(_publish(hub, checkpoint)) == []
        for kind in CLASSES:
            checkpoint.check(kind.from_pretrained(_publish(hub, checkpoint, kind.__name__).folder))


def modelopts_settings_in_their_own_file_and_gguf(hub, folder):
    checkpoint = make_with(modelopt_nvfp4(), folder / "nvfp4", num_hidden_layers=1)
    with checkpoint.editing_config() as config:
        del config["quantization_config"]
    (checkpoint.folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    published = _publish(hub, checkpoint)
    assert inspect_model(published.folder, None, False).layers[0]["type"] == "nvfp4" and not _faults(published)
    published.check()
    (folder / "gguf").mkdir()
    (folder / "gguf/model.gguf").write_bytes(b"GGUF")
    assert not _faults(_publish(hub, Checkpoint(folder / "gguf", None)))


def bad_settings_are_refused_before_any_weights_are_downloaded(hub, folder):
    published = _publish(hub, make(folder, "gptq"))
    (folder / "quantize_config.json").write_text('{"bits": 8}')
    with pytest.raises(ValueError, match="contradict"):
        published.load()
    assert not hub.downloads(".safetensors")


def check_reads_headers_and_force_download_mends_a_file(hub, folder):
    checkpoint = make_with(compressed_tensors(), folder)
    checkpoint.shard()
    published = _publish(hub, checkpoint)
    report = inspect_model(published.folder, None, False)
    assert not report.faults and report.layers[0]["count"] == 14 and "headers" in report.unchecked[0]
    assert not hub.downloads(".safetensors")
    published.check()
    next(Path(os.environ["HF_HOME"]).rglob(f"*{folder.name}/**/model-00001*.safetensors")).write_bytes(b"cut short")
    with pytest.raises(OSError, match="truncated"):
        published.load()
    published.check(force_download=True)
    assert len(hub.downloads(".safetensors")) == 4


def check_sees_a_file_that_is_cut_short_and_takes_any_type(hub, folder):
    checkpoint, file = make(folder), folder / "model.safetensors"
    with checkpoint.editing_tensors() as tensors:
        tensors["spare"] = torch.zeros(4, dtype=torch.uint8)
    whole = file.read_bytes()
    length = int.from_bytes(whole[:8], "little")
    for dtype in ("F8_E8M0", "F4"):
        header = whole[8 : 8 + length].replace(b'"U8"', f'"{dtype}"'.encode())
        file.write_bytes(len(header).to_bytes(8, "little") + header + whole[8 + length :])
        assert _faults(_publish(hub, checkpoint, dtype)) == []
    file.write_bytes(whole[: len(whole) // 2])
    assert "truncated" in _faults(_publish(hub, checkpoint))[0]


def an_adapter_finds_its_base_on_the_hub_and_not_on_this_machine(hub, folder):
    import peft

    checkpoint = make(folder / "base")
    model = peft.get_peft_model(_publish(hub, checkpoint).load(), peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(folder / "adapter")
    local = shutil.copytree(folder / "adapter", folder / "local")
    config = json.loads((local / "adapter_config.json").read_bytes())
    (local / "adapter_config.json").write_text(
        json.dumps({**config, "base_model_name_or_path": str(checkpoint.folder)})
    )
    for kind in CLASSES:
        checkpoint.check(kind.from_pretrained(_publish(hub, Checkpoint(folder / "adapter", None)).folder))
        checkpoint.check(kind.from_pretrained(str(local)))
        with pytest.raises(ValueError, match="base_model_name_or_path"):
            kind.from_pretrained(_publish(hub, Checkpoint(local, None)).folder)
