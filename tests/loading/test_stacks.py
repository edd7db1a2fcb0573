"""Experts that a file holds in stacks are separate layers in the model, and stacks again in a save."""

import pickle
import re

import pytest
import torch
import transformers

from compat_patches.checkpoints import files
from compat_patches.cli import main
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.patches.probes.tiny import logits, tiny_model
from tests import stacks, writers
from tests.writers import compressed_nvfp4, fp8, modelopt_nvfp4, mxfp4

from .checkpoints import ON_DISK, Checkpoint, make_with

AS_TRANSFORMERS = {"weight": "", "weight_scale_inv": "_scale_inv"}
BY_CHANNEL = writers.named(lambda weight: writers.eight_bit(weight, (1, None)), "ab", {"quant_method": "fbgemm_fp8"})
STATIC = fp8(None, others={"activation_scale": 0.5}, activation_scheme="static")
CASES = {
    "gpt-oss": ("gpt_oss", mxfp4(), stacks.as_gpt_oss),
    "ModelOpt's gpt-oss": ("gpt_oss", modelopt_nvfp4(), stacks.as_modelopt),
    "ModelOpt's Llama 4": ("llama4_text", modelopt_nvfp4(), stacks.as_modelopt),
    "FBGEMM": ("llama4_text", BY_CHANNEL, lambda *x: stacks.as_parameters(*x, {"a": "", "b": "_scale"}, True, True)),
    "transposed blocks": (
        "llama4_text",
        fp8((32, 16)),
        lambda *x: stacks.as_parameters(*x, AS_TRANSFORMERS, True, True),
    ),
    "transformers 5": ("qwen3_moe", fp8(), lambda *x: stacks.as_parameters(*x, AS_TRANSFORMERS, False)),
    "by tensor": ("qwen3_moe", STATIC, lambda *x: stacks.as_parameters(*x, AS_TRANSFORMERS, False)),
}


def make_stacked(folder, family, writer, stack, dense_block=None):
    if family not in transformers.CONFIG_MAPPING or (family == "qwen3_moe" and transformers.__version__ < "5"):
        pytest.skip(f"transformers {transformers.__version__} does not stack the experts of {family}")
    model = tiny_model(family, **({"intermediate_size_mlp": 64} if family == "llama4_text" else {})).half()
    for parameter in (parameter for name, parameter in model.named_parameters() if ".experts." in name):
        parameter.data.normal_(0, 0.1)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    dense, checkpoint = model.state_dict(), Checkpoint(folder, None)
    wanted = {key: tensor for key, tensor in dense.items() if f"layers.{dense_block}." not in key}
    packed = stack(wanted, writer)
    with checkpoint.editing_tensors() as tensors:
        tensors |= {key: tensor for key, tensor in dense.items() if wanted.get(key, tensor) is tensor} | packed
    with checkpoint.editing_config() as config:
        config |= {"quantization_config": writer.settings, "torch_dtype": "float16"}
    model.float().load_state_dict({**dense, **wanted})
    return Checkpoint(folder, logits(model))


def count_packed(model):
    return sum(isinstance(module, QuantizedLinear) for module in model.modules())


@pytest.mark.parametrize("name", CASES)
def test_the_models_own_stacks(name, tmp_path):
    checkpoint = make_stacked(tmp_path / "model", *CASES[name])
    model = checkpoint.check()
    assert count_packed(model) == 2 * 4 * 3
    checkpoint.check_saving(model, tmp_path / "saved")
    assert main(["check", str(checkpoint.folder)]) == 0
    checkpoint.check(model.dequantize())
    assert model.state_dict().keys() >= {key for key in checkpoint.tensors() if key.endswith("_proj")}


@pytest.mark.parametrize("writer", [compressed_nvfp4(), writers.compressed_tensors(symmetric=False, act_order=True)])
def test_stacks_of_layers(writer, tmp_path):
    checkpoint = make_with(writer, tmp_path / "model", "qwen2_moe")
    with checkpoint.editing_tensors() as tensors:
        stacks.stack_layers(tensors)
    assert not any(re.search(r"experts\.\d", key) for key in tensors)
    checkpoint.check_saving(checkpoint.check(), tmp_path / "saved")


def test_a_block_may_be_left_dense(tmp_path):
    checkpoint = make_stacked(tmp_path / "model", *CASES["gpt-oss"], dense_block=0)
    model = checkpoint.check()
    assert count_packed(model) == 4 * 3
    checkpoint.check_saving(model, tmp_path / "saved")


@pytest.mark.parametrize("is_mapped", [True, False])
def test_on_disk_and_in_small_shards(is_mapped, tmp_path, monkeypatch):
    checkpoint = make_stacked(tmp_path / "model", *CASES["gpt-oss"])
    if not is_mapped:
        monkeypatch.setattr(files, "sys", type(sys := files.sys)(sys.__name__))
        monkeypatch.setattr(files.sys, "platform", "win32", raising=False)
    model = checkpoint.check(device_map=ON_DISK)
    assert model.model.layers[1].mlp.experts[0].up_proj.codes.is_meta
    checkpoint.check_saving(model, tmp_path / "saved", max_shard_size=9000)


def test_a_pickled_model_still_saves_its_stacks(tmp_path):
    checkpoint = make_stacked(tmp_path / "model", *CASES["ModelOpt's gpt-oss"])
    checkpoint.check_saving(pickle.loads(pickle.dumps(checkpoint.load())), tmp_path / "saved")


def test_a_shared_scale_that_was_changed_in_one_expert_is_not_saved_for_all(tmp_path):
    model = make_stacked(tmp_path / "model", *CASES["ModelOpt's gpt-oss"]).load()
    model.model.layers[0].mlp.experts[1].up_proj.weight_scale_2.mul_(2)
    with pytest.raises(ValueError, match="gate_up_proj_weight_scale_2: several layers share it"):
        model.save_pretrained(tmp_path / "saved")


def test_a_block_of_scales_that_spans_gate_and_up_is_not_misread(tmp_path):
    checkpoint = make_stacked(tmp_path, "llama4_text", fp8((192, 32)), CASES["transposed blocks"][2])
    with pytest.raises(ValueError, match="a block of 192 rows holds some of the gate and some of up"):
        checkpoint.load()


def test_dense_experts_on_request_take_an_adapter_for_their_stacks(tmp_path):
    peft, checkpoint = pytest.importorskip("peft"), make_stacked(tmp_path, *CASES["gpt-oss"])
    model = checkpoint.load(quantization_config=transformers.Mxfp4Config(dequantize=True), torch_dtype=torch.bfloat16)
    assert model.model.layers[0].mlp.experts.gate_up_proj.shape == (4, 64, 256)
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["mlp.experts.gate_up_proj"])
    checkpoint.check(peft.get_peft_model(model, config).merge_and_unload(), limit=0.1)
