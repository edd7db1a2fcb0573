"""No model comes back with a random weight or a dropped tensor."""

import pytest
import torch

from .checkpoints import make

LAYER = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize("key", [f"{LAYER}.qzeros", f"{LAYER}.scales", f"{LAYER}.qweight", "model.norm.weight"])
def test_a_missing_tensor(checkpoint, key):
    with checkpoint.editing_tensors() as tensors:
        del tensors[key]
    with pytest.raises(ValueError, match=key.rpartition(".")[0]):
        checkpoint.load()


def test_a_missing_expert(method, tmp_path):
    checkpoint = make(tmp_path, method, "qwen2_moe")
    with checkpoint.editing_tensors() as tensors:
        for key in [key for key in tensors if "layers.1.mlp.experts.3." in key]:
            del tensors[key]
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.3\."):
        checkpoint.load()


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("group_size", 64, "contradicts the tensors.*group_size=64"),
        ("group_size", 0, "group_size is 0"),
        ("bits", 5, "5 bits"),
        ("num_hidden_layers", 1, "no place for these packed tensors: model.layers.1"),
        ("intermediate_size", 64, "contradicts the tensors"),
    ],
)
def test_a_config_that_contradicts_the_tensors(checkpoint, setting, value, message):
    with checkpoint.editing_config() as config:
        (config if setting in config else config["quantization_config"])[setting] = value
    with pytest.raises(ValueError, match=message):
        checkpoint.load()


def test_packed_tensors_without_any_settings(checkpoint):
    with checkpoint.editing_config() as config:
        del config["quantization_config"]
    with pytest.raises(ValueError, match="no place for these packed tensors"):
        checkpoint.load()


@pytest.mark.parametrize(
    ("method", "settings", "name"),
    [("awq", {"version": "gemv"}, "GEMV"), ("gptq", {"checkpoint_format": "marlin"}, "MARLIN")],
)
def test_a_packing_that_nobody_here_can_read(checkpoint, settings, name):
    with checkpoint.editing_config() as config:
        config["quantization_config"].update(settings)
    with checkpoint.editing_tensors() as tensors:
        tensors[f"{LAYER}.qweight"] = tensors[f"{LAYER}.qweight"].T.contiguous()
    with pytest.raises(ValueError, match=f"packed for {name}"):
        checkpoint.load()


def test_a_g_idx_out_of_range(tmp_path):
    checkpoint = make(tmp_path, "gptq")
    with checkpoint.editing_tensors() as tensors:
        tensors[f"{LAYER}.g_idx"][5] = 9
    with pytest.raises(ValueError, match="g_idx holds groups 0 to 9"):
        checkpoint.check()


@pytest.mark.parametrize("damage", ["truncated", "missing"])
def test_a_damaged_shard(checkpoint, damage):
    checkpoint.shard()
    shard = checkpoint.folder / "model-00002-of-00002.safetensors"
    shard.unlink() if damage == "missing" else shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(OSError, match=f"{shard.name}.*{damage}"):
        checkpoint.load()
    assert torch.get_default_dtype() == torch.float32


def test_a_shard_without_its_index(checkpoint):
    checkpoint.shard()
    for name in ("model.safetensors.index.json", "model-00002-of-00002.safetensors"):
        (checkpoint.folder / name).unlink()
    with pytest.raises(OSError, match=r"the shard model-00001-of-00002\.safetensors, but not the index"):
        checkpoint.load()
