"""A save leaves the folder with one whole model, the old one or the new."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from tests.writers import compressed_tensors, gptq, hqq

from .checkpoints import DEVICE, Checkpoint, make, make_with


@pytest.fixture
def old(tmp_path):
    """Sharded, with settings that would make any other GPTQ model load as `gptq_v2`, and with a file of the user's."""
    writer = gptq(offset=0, checkpoint_format="gptq_v2")
    checkpoint = make_with(writer, tmp_path / "old", num_hidden_layers=1, vocab_size=160)
    checkpoint.shard()
    (checkpoint.folder / "quantize_config.json").write_text(json.dumps(writer.settings))
    (checkpoint.folder / "notes.safetensors.txt").write_text("mine")
    return checkpoint


@pytest.fixture(params=["save_pretrained", "awq", "gptq"])
def new(request, tmp_path):
    """A function that saves another model into a folder, and that model's logits."""
    checkpoint = make(tmp_path / "new", "awq" if request.param == "awq" else "gptq", num_hidden_layers=1)
    if request.param == "save_pretrained":
        return checkpoint.load().save_pretrained, checkpoint.expected
    return checkpoint.from_quantized(request.param).save_quantized, checkpoint.expected


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_nothing_stale_is_left_and_the_users_files_are(old, new):
    save, expected = new
    save(str(old.folder))
    Checkpoint(old.folder, expected).check()
    left = {path.name for path in old.folder.iterdir()}
    assert "notes.safetensors.txt" in left
    assert not [name for name in left if "-of-" in name or "index" in name or name.startswith(".")]


def test_tensors_that_gptqmodel_has_rearranged_are_not_saved_over_the_old_model(old, tmp_path):
    model, before = make(tmp_path / "new", "gptq", num_hidden_layers=1).load(), contents(old.folder)
    look_alike = type("TorchAtenLinear", (torch.nn.Module,), {"__module__": "gptqmodel.nn_modules.qlinear"})()
    look_alike.in_features, look_alike.out_features = 64, 128
    for name, tensor in model.model.layers[0].mlp.up_proj.state_dict().items():
        look_alike.register_buffer(name, tensor)
    model.model.layers[0].mlp.up_proj = look_alike
    model.save_pretrained(tmp_path / "as-read")
    model.save_pretrained(tmp_path / "as-variant", variant="own", max_shard_size="20KB")
    assert (tmp_path / "as-variant/model.safetensors.index.own.json").exists()

    look_alike.qweight = look_alike.qweight.T.contiguous().view(torch.uint8)
    for variant in (None, "own"):
        with pytest.raises(ValueError, match="gptqmodel has rearranged its tensors"):
            model.save_pretrained(old.folder, variant=variant)
    assert contents(old.folder) == before


def test_an_interrupt_or_a_kill_at_any_move_leaves_the_old_model(old, new, monkeypatch, tmp_path):
    (save, _), before, replace, killed = new, contents(old.folder), Path.replace, []

    def stop_at_the_last_move(source, target):
        if source.parent.name == "new":  # a copy is the folder as a kill would leave it
            killed.append(shutil.copytree(old.folder, tmp_path / f"killed-{len(killed)}"))
            if source.name == "config.json":
                raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as during, pytest.raises(KeyboardInterrupt):
        during.setattr(Path, "replace", stop_at_the_last_move)
        save(str(old.folder))
    assert contents(old.folder) == before
    assert len(killed) >= 2
    for folder in (killed[0], killed[-1]):
        Checkpoint(folder, old.expected).check()


def test_a_full_disk_leaves_the_old_model(old, new, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    before = contents(old.folder)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        new[0](str(old.folder))
    assert contents(old.folder) == before


def test_a_model_saves_over_the_files_that_it_maps(old):
    model = old.load()
    model.save_pretrained(old.folder)
    old.check(model)
    old.check()


def test_the_saved_config_has_the_names_that_transformers_4_reads(tmp_path):
    is_5 = transformers.__version__ >= "5"
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}} if is_5 else {"rope_theta": 5e4}
    make(tmp_path / "read", num_hidden_layers=1, **rope).load().save_pretrained(tmp_path / "saved")
    config = json.loads((tmp_path / "saved/config.json").read_bytes())
    assert (config["rope_theta"], config["torch_dtype"]) == (5e4, "float16")


@pytest.mark.parametrize(
    "writer", [gptq(), compressed_tensors(), hqq()], ids=lambda each: each.settings["quant_method"]
)
def test_an_offloaded_model_runs_and_saves(writer, tmp_path):
    checkpoint = make_with(writer, tmp_path / "read")
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), DEVICE)
    places |= {"model.layers.0": "disk", "model.layers.1": "cpu"}
    model = checkpoint.check(device_map=places, offload_folder=tmp_path / "offload")
    checkpoint.check_saving(model, tmp_path / "saved")
