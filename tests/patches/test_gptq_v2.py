"""auto-gptq.v2-checkpoints, through both loaders."""

import codecs
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from compat_patches.patches.transformers.loading.upstream import missing_requirement
from tests.oracle import random_weight, relative_error

from .libraries import upstream

IDS = torch.arange(12)[None]


def write_checkpoint(folder, **settings):
    """Returns the logits of the same model with dense weights."""
    transformers = upstream("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).half().float().eval()
    state = {name: tensor.half() for name, tensor in model.state_dict().items()}
    for name, linear in model.model.named_modules(prefix="model"):
        if isinstance(linear, torch.nn.Linear):
            weight = random_weight("gptq", 128, 128, 128, v2="v2" in str(settings).lower())
            linear.weight.data = weight.dense.T.float()
            del state[f"{name}.weight"]
            state |= {f"{name}.{key}": t for key, t in zip(("qweight", "scales", "qzeros", "g_idx"), weight[1:5])}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": False, **settings}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({**model.config.to_dict(), "quantization_config": settings}))
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    return model(IDS).logits


def through_transformers(folder, device):
    upstream("auto_gptq")
    model = upstream("transformers").AutoModelForCausalLM.from_pretrained(folder, device_map={"": device})
    return model, model.save_pretrained


def through_auto_gptq(folder, device):
    model = upstream("auto_gptq").AutoGPTQForCausalLM.from_quantized(str(folder), device_map={"": device})
    return model, lambda target: model.save_quantized(str(target))


def error_of(model, want, device):
    return relative_error(model(IDS.to(device)).logits, want)


@pytest.mark.parametrize("load", [through_transformers, through_auto_gptq])
def test_misread_without_the_patch_and_right_with_it(load, patches, device, tmp_path):
    if load is through_transformers and missing_requirement("gptq"):
        pytest.skip("transformers cannot load through auto-gptq here, so our loader serves")
    want = write_checkpoint(tmp_path, checkpoint_format="gptq_v2")
    kernels = "upstream" if load is through_transformers else "auto"
    patches(COMPAT_PATCHES_DISABLE="auto-gptq.v2-checkpoints", COMPAT_PATCHES_KERNELS=kernels)
    assert error_of(load(tmp_path, device)[0], want, device) > 0.1
    for others_off in ("auto-gptq.fast-kernel", ""):
        patches(COMPAT_PATCHES_DISABLE=others_off, COMPAT_PATCHES_KERNELS=kernels)
        assert error_of(load(tmp_path, device)[0], want, device) < 5e-3


@pytest.mark.parametrize("load", [through_transformers, through_auto_gptq])
def test_saving_keeps_the_tensors_and_the_format(load, patches, device, tmp_path):
    want = write_checkpoint(tmp_path, format="GPTQ_V2")
    load(tmp_path, device)[1](tmp_path / "again")
    (saved,) = (tmp_path / "again").glob("*.safetensors")
    original, saved = load_file(tmp_path / "model.safetensors"), load_file(saved)
    assert all(torch.equal(saved[name], tensor) for name, tensor in original.items())
    assert error_of(load(tmp_path / "again", device)[0], want, device) < 5e-3


@pytest.mark.parametrize("load", [through_transformers, through_auto_gptq])
def test_an_ordinary_checkpoint_loaded_afterwards_is_unaffected(load, patches, device, tmp_path):
    patches(COMPAT_PATCHES_KERNELS="triton")
    write_checkpoint(tmp_path, checkpoint_format="gptq_v2")
    load(tmp_path, device)
    want = write_checkpoint(tmp_path, checkpoint_format="gptq")
    assert error_of(load(tmp_path, device)[0], want, device) < 5e-3


def test_the_format_is_read_also_when_the_caller_brings_the_settings(patches, device, tmp_path):
    auto_gptq = upstream("auto_gptq")
    want = write_checkpoint(tmp_path, checkpoint_format="gptq_v2")
    path = tmp_path / "quantize_config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    settings = auto_gptq.BaseQuantizeConfig(bits=4, group_size=128, desc_act=False, sym=False)
    model = auto_gptq.AutoGPTQForCausalLM.from_quantized(
        str(tmp_path), device_map={"": device}, quantize_config=settings
    )
    assert error_of(model, want, device) < 5e-3
