"""Whichever loader reads a checkpoint, a layer gets what it needs. What the caller leaves out is no fault."""

import sys

import pytest
import torch
import transformers
from torch import nn

from compat_patches.checkpoints import files
from compat_patches.checkpoints.dialects import DIALECTS, Scheme
from compat_patches.checkpoints.dropped import Load, faults_of_scales
from compat_patches.cli import main
from compat_patches.patches.probes.tiny import TOKENS, logits, tiny_model
from tests.writers import Writer, compressed_tensors, gptq, hqq

from .checkpoints import DEVICE, make_with

LAYER = "model.layers.0.mlp.up_proj"
skips_unknown_methods = pytest.mark.skipif(transformers.__version__ < "4.49", reason="it refuses an unknown method")


def scaled(dtype, scale_name, method):
    def pack(name, weight):
        scale = weight.float().abs().max() / 100
        codes = (weight / scale).round().to(dtype)
        return {"weight": codes, scale_name: scale, "input_scale": scale + 1}, codes.double() * scale

    return Writer(method and {"quant_method": method}, pack)


@pytest.mark.parametrize(
    "writer",
    [
        scaled(torch.float8_e4m3fn, "weight_scale", None),
        pytest.param(scaled(torch.float8_e4m3fn, "weight_scale", "unheard-of"), marks=skips_unknown_methods),
        pytest.param(scaled(torch.float8_e4m3fn, "alpha", "unheard-of"), marks=skips_unknown_methods),
    ],
)
def test_codes_whose_scales_are_dropped(writer, tmp_path, capsys):
    checkpoint = make_with(writer, tmp_path, num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"drops these tensors.*down_proj\.(weight_scale|alpha)"):
        checkpoint.load()
    assert main(["check", str(tmp_path)]) == 1 and "drops these" in " ".join(capsys.readouterr().out.split())


@skips_unknown_methods
def test_dense_weights_beside_spare_scales_load_and_a_missing_one_does_not(tmp_path):
    fake = Writer({"quant_method": "unheard-of"}, lambda _, w: ({"weight": w, "weight_scale": torch.ones(1)}, w))
    checkpoint = make_with(fake, tmp_path, num_hidden_layers=1)
    checkpoint.check()
    assert main(["check", str(tmp_path)]) == 0
    with checkpoint.editing_tensors() as tensors:
        del tensors["model.norm.weight"]
    with pytest.raises(ValueError, match=r"left random: model\.norm\.weight"):
        checkpoint.load()


FP4, FP8, ONE = torch.ones(4, 8, dtype=torch.uint8), torch.ones(4, 4).to(torch.float8_e4m3fn), torch.ones(1)


@pytest.mark.parametrize(
    ("used", "dropped", "fault"),
    [
        (
            {"weight": FP8, "weight_scale": ONE},
            {"input_scale": ONE, "k_scale": ONE, "weight_zero_point": 0 * ONE},
            None,
        ),
        ({"weight": FP8, "weight_scale": ONE}, {"weight_g_idx": torch.arange(4), "weight_format": ONE}, None),
        ({"weight": FP8, "weight_scale": ONE}, {"weight_zero_point": ONE}, "weight_zero_point"),
        ({"weight": FP8, "weight_scale": ONE}, {"pre_quant_scale": ONE}, "pre_quant_scale"),
        ({"weight": FP8, "weight_scale": ONE}, {"weight_g_idx": torch.tensor([1, 0])}, "weight_g_idx"),
        ({"weight": FP4, "weight.quant_map": ONE}, {"weight.absmax": ONE}, "weight.absmax"),
        ({"weight": FP8, "input_scale": ONE}, {}, "lacks the scales"),
        ({"weight_packed": FP4, "weight_scale": FP8}, {}, "lacks the scales"),
    ],
)
def test_what_a_layer_of_any_format_needs(used, dropped, fault):
    checkpoint = files.Checkpoint("", {f"0.{name}": tensor for name, tensor in {**used, **dropped}.items()})
    load = Load(nn.Sequential(nn.Linear(4, 4)), [], [f"0.{name}" for name in dropped], "some", has_quantizer=True)
    faults = list(faults_of_scales(load, checkpoint, {key: key for key in checkpoint.tensors}))
    assert fault in faults[0] if fault else not faults


@pytest.mark.parametrize("is_applied", [True, False])
def test_nvfp4_experts_that_were_stacked_without_their_global_scale(is_applied):
    tensors = {"weight_packed": FP4, "weight_scale": FP8, "weight_global_scale": 1000 * ONE}
    checkpoint = files.Checkpoint("", {f"mlp.experts.0.up_proj.{name}": t for name, t in tensors.items()})
    stacked = nn.ParameterDict({"gate_up_proj": torch.full((1, 4, 16), 6 * 448 / (1000 if is_applied else 1))})
    load = Load(nn.ModuleDict({"mlp": nn.ModuleDict({"experts": stacked})}), [], [], "compressed-tensors", True)
    assert any(faults_of_scales(load, checkpoint, {key: key for key in checkpoint.tensors})) != is_applied


def test_a_dialect_says_which_keys_make_a_layer(monkeypatch):
    class Nf4(Scheme):
        tensor_names = {"qweight": "weight", "scales": "weight.absmax"}  # noqa: RUF012
        is_packed_layer = classmethod(lambda cls, tensors: "weight.absmax" in tensors)

    monkeypatch.setitem(DIALECTS, "nf4", Nf4)
    monkeypatch.setattr(files, "packed_names", files.packed_names.__wrapped__)
    layers = files.Checkpoint("", {"a.weight": FP8, "a.weight.absmax": ONE, "b.weight": FP8}).packed_layers
    assert {layer: set(tensors) for layer, tensors in layers.items()} == {"a": {"weight", "weight.absmax"}}


def test_a_caller_may_take_fewer_layers(checkpoint):
    whole, cut = checkpoint.load(), checkpoint.load(num_hidden_layers=1)
    del whole.model.layers[1]
    assert torch.equal(logits(cut), logits(whole))


def test_a_packed_part_that_is_not_built(checkpoint):
    with checkpoint.editing_tensors() as tensors:
        tensors |= {f"talker.{key}": tensor.clone() for key, tensor in tensors.items()}
    checkpoint.check()


def test_a_caller_may_add_a_head(checkpoint):
    class WithValueHead(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.value_head = nn.Linear(config.hidden_size, 1)

    checkpoint.check(WithValueHead.from_pretrained(checkpoint.folder, device_map=DEVICE))


@pytest.mark.skipif(transformers.__version__ < "4.50", reason="it leaves a resized weight of a quantized model empty")
def test_a_caller_may_resize_a_head(tmp_path):
    dense = transformers.LlamaForSequenceClassification(tiny_model(num_hidden_layers=1).config)
    make_with(gptq(), tmp_path / "classifier", dense, run=lambda model: None)
    model = type(dense).from_pretrained(tmp_path / "classifier", num_labels=5, ignore_mismatched_sizes=True)
    assert model(TOKENS).logits.shape == (2, 5)


@pytest.mark.parametrize("writer", [gptq(), compressed_tensors(symmetric=False), hqq()])
def test_on_windows_no_file_stays_mapped(writer, tmp_path, monkeypatch):
    checkpoint = make_with(writer, tmp_path, "qwen2_moe")
    checkpoint.shard()
    monkeypatch.setattr(files, "sys", type(sys)("sys"))
    monkeypatch.setattr(files.sys, "platform", "win32", raising=False)
    monkeypatch.setattr(files, "map_tensors", lambda path: pytest.fail(f"{path} is mapped"))
    checkpoint.check_saving(checkpoint.check(), tmp_path / "saved")
    assert main(["check", str(tmp_path)]) == 0
