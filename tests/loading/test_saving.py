"""A save leaves the folder with one whole model, the old one or the new."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from compat_patches.patches.probes.tiny import logits, tiny_model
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


def test_an_interrupt_leaves_the_old_model_and_a_kill_the_old_or_the_new(old, new, monkeypatch, tmp_path):
    (save, expected), before, replace, killed = new, contents(old.folder), Path.replace, []

    def stop_at_the_last_move(source, target):
        if old.folder in (source.parent, Path(target).parent):  # a copy is the folder as a kill would leave it
            killed.append(shutil.copytree(old.folder, tmp_path / f"killed-{len(killed)}"))
            if (source.parent.name, source.name) == ("ready", "config.json"):
                monkeypatch.setattr(Path, "replace", replace)
                raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", stop_at_the_last_move)
    with pytest.raises(KeyboardInterrupt):
        save(str(old.folder))
    assert contents(old.folder) == before
    Checkpoint(killed[2], old.expected).check()
    Checkpoint(killed[-1], expected).check(transformers.LlamaForCausalLM.from_pretrained(killed[-1]).to(DEVICE))


@pytest.mark.parametrize("described", ["shards", "auto-gptq's file", "nothing"])
def test_a_file_that_would_win_or_be_lost_stops_the_save(described, old, tmp_path):
    model, folder = old.load(), old.folder if described == "shards" else tmp_path / "other"
    if described == "auto-gptq's file":
        make_with(gptq(model_file_base_name="own"), folder, num_hidden_layers=1)
        (folder / "model.safetensors").rename(folder / "own.safetensors")
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_text("another model")
    before = contents(folder)
    with pytest.raises(FileExistsError, match=r"it holds model\.safetensors, which is no part"):
        model.save_pretrained(folder, max_shard_size="20KB" if described == "shards" else "1GB")
    assert contents(folder) == before


def test_other_models_are_kept(old, new):
    others = ["gptq_model-8bit-128g.safetensors", "model.bin", "model.fp16.safetensors", "optimizer.bin"]
    for name in others:
        (old.folder / name).write_text(name)
    new[0](str(old.folder))
    Checkpoint(old.folder, new[1]).check()
    assert [(old.folder / name).read_text() for name in others] == others


def test_auto_gptq_keeps_one_file_for_each_quantization(tmp_path):
    for bits in (8, 4, 4):
        checkpoint = make_with(gptq(bits, sym=True), tmp_path / str(bits), num_hidden_layers=1)
        model = checkpoint.from_quantized("gptq")
        model.quantize_config.model_file_base_name = None
        model.save_quantized(str(tmp_path / "all"))
    assert len(list(tmp_path.glob("all/gptq_model-[48]bit-32g.safetensors"))) == 2
    Checkpoint(tmp_path / "all", checkpoint.expected).check()


@pytest.mark.parametrize("over", ["its packed self", "its dense self", "an adapter"])
def test_a_dequantized_model_is_what_loads_afterwards(over, tmp_path):
    checkpoint = make(tmp_path, "gptq", num_hidden_layers=1)
    model = checkpoint.load().dequantize()
    if over == "an adapter":
        (tmp_path / "adapter_config.json").write_text("{}")
        with pytest.raises(FileExistsError, match="adapter_config"):
            model.save_pretrained(tmp_path)
        return
    if over == "its dense self":
        model.save_pretrained(tmp_path)
    model.lm_head.weight.data.neg_()
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    Checkpoint(tmp_path, -checkpoint.expected).check()


def test_a_dense_model_replaces_a_packed_one_with_its_settings(old):
    tiny_model().save_pretrained(old.folder)
    Checkpoint(old.folder, logits(tiny_model())).check()
    assert not (old.folder / "quantize_config.json").exists()


def test_a_dense_model_is_saved_over_a_dense_one_as_ever(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "quant_config.json").write_text(json.dumps(gptq().settings))
    before = set(os.listdir(tmp_path))
    tiny_model().save_pretrained(tmp_path, max_shard_size="100KB")
    assert before < set(os.listdir(tmp_path))


def test_a_variant_leaves_the_main_model_readable(old, tmp_path):
    old.load().save_pretrained(old.folder, variant="copy")
    with pytest.raises(FileExistsError, match="quantized otherwise"):
        make(tmp_path / "new", "gptq", num_hidden_layers=1).load().save_pretrained(old.folder, variant="other")
    old.check(variant="copy")
    old.check()


@pytest.mark.skipif(os.name == "nt", reason="needs modes and links")
def test_files_keep_their_modes_and_links_are_not_followed(old, new, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    for file in list(old.folder.iterdir()):  # as in the Hub's cache
        file.chmod(0o640)
        file.symlink_to(os.path.relpath(file.rename(blobs / file.name), old.folder))
    (old.folder / ".compat-patches.lock").symlink_to(blobs / "config.json")
    before = contents(blobs)
    new[0](str(old.folder))
    Checkpoint(old.folder, new[1]).check()
    assert contents(blobs) == before
    assert {file.stat().st_mode & 0o777 for file in old.folder.iterdir()} == {0o640}


def test_a_file_that_cannot_be_moved_leaves_the_folder_as_it_was(old, new, monkeypatch):
    """As on Windows, when a model maps it."""
    before, replace, mapped = contents(old.folder), Path.replace, old.folder / "model-00001-of-00002.safetensors"

    def refuse_the_mapped_file(source, target):
        if mapped in (source, target):
            raise PermissionError("in use")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refuse_the_mapped_file)
    with pytest.raises(PermissionError, match="in use"):
        new[0](str(old.folder))
    assert contents(old.folder) == before and not list(old.folder.glob(".*"))


def test_threads_that_save_at_once(old, tmp_path):
    checkpoint = make(tmp_path / "new", num_hidden_layers=1)
    model = checkpoint.load()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: model.save_pretrained(old.folder, max_shard_size=size), ["20KB", "1GB"] * 4))
    Checkpoint(old.folder, checkpoint.expected).check()
    assert not list(old.folder.glob(".*"))


def test_a_process_that_is_not_the_main_one_changes_nothing(old, tmp_path):
    before = contents(old.folder)
    make(tmp_path / "new", num_hidden_layers=1).load().save_pretrained(old.folder, is_main_process=False)
    assert contents(old.folder) == before


@pytest.mark.parametrize("failing", [None, "the model card", "the upload"])
def test_an_upload_follows_the_save_and_takes_only_its_files(failing, old, tmp_path, monkeypatch):
    checkpoint, uploaded = make(tmp_path / "new", num_hidden_layers=1), []

    def make_card(*args, **kwargs):
        if failing == "the model card":
            raise ConnectionError(failing)
        return SimpleNamespace(save=lambda path: Path(path).write_text("card"))

    def commit(repo_id, operations, **options):
        if failing:
            raise ConnectionError(failing)
        uploaded.extend([repo_id, *sorted(operation.path_in_repo for operation in operations)])

    api = SimpleNamespace(create_repo=lambda repo_id, **_: SimpleNamespace(repo_id=repo_id), create_commit=commit)
    monkeypatch.setattr(transformers.modeling_utils, "create_and_tag_model_card", make_card)
    for module in (transformers.modeling_utils, transformers.utils.hub):
        for name, value in {**vars(api), "hf_api": lambda: api}.items():
            monkeypatch.setattr(module, name, value, raising=False)
    with pytest.raises(ConnectionError, match=failing) if failing else nullcontext():
        checkpoint.load().save_pretrained(old.folder, push_to_hub=True)
    Checkpoint(old.folder, checkpoint.expected).check()
    assert failing or uploaded == ["old", "README.md", "config.json", "generation_config.json", "model.safetensors"]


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
