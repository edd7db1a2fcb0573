"""A tiny packed checkpoint, and beside it the dense one that it stands for. The product takes no part in either."""

import itertools
import json
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from compat_patches.patches.probes.tiny import TOKENS, tiny_model
from tests import stacks, writers
from tests.oracle import random_weight, relative_error

GROUP_SIZE = 32
_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": GROUP_SIZE}
SETTINGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE, "version": "gemm", "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": False},
    "act-order": {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": False, "desc_act": True},
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    },
}

WRITERS = {"fp8": writers.fp8(), "nvfp4": writers.modelopt_nvfp4(), "mxfp4": writers.mxfp4()}
SETTINGS |= {form: writer.settings for form, writer in WRITERS.items()}


class Twins(NamedTuple):
    folder: Path

    def packed(self, **options):
        return load(self.folder / "packed", **options)

    def dense(self, **options):
        return load(self.folder / "dense", **options)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **{"torch_dtype": torch.float32, **options})


def write_twins(folder, form="awq", family="llama", packs_head=False, group_size=GROUP_SIZE, **sizes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    model = tiny_model(family, **sizes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    model.half().save_pretrained(folder / "dense")
    dense, packed = {k: t.clone() for k, t in load_file(folder / "dense/model.safetensors").items()}, {}
    if family == "gpt_oss":
        packed = (_own_stacks if form in WRITERS else _packed_stacks)(dense, form, group_size)
    for key, tensor in dense.items():
        is_wanted = re.search(r"\.\d+\..*\.weight$", key) or (packs_head and key == "lm_head.weight")
        if is_wanted and tensor.dim() == 2 and not any(size % GROUP_SIZE for size in tensor.shape):
            is_conv1d = family == "gpt2"
            tensors, exact = _random_layer(form, group_size, *(tensor.shape if is_conv1d else tensor.shape[::-1]))
            packed.update({key.removesuffix("weight") + name: part.contiguous() for name, part in tensors.items()})
            dense[key] = (exact if is_conv1d else exact.T).float().contiguous()
        elif not (family == "gpt_oss" and ".experts." in key):
            packed[key] = tensor
    (folder / "packed").mkdir()
    for name, tensors in (("dense", dense), ("packed", packed)):
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "dense/config.json").read_bytes())
    settings = {**SETTINGS[form], **({"lm_head": True} if packs_head else {})}
    settings |= {"group_size": group_size} if "bits" in settings else {}
    (folder / "packed/config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    return Twins(folder)


def _packed_stacks(dense, form, group_size):
    """gpt-oss stacks its experts even in the dense checkpoint, as [experts, inputs, outputs], gate and up in turns."""
    packed = {}
    for key in [key for key in dense if key.endswith("_proj")]:
        block, _, stack = key.rpartition(".")
        names, dense[key] = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack], dense[key].float()
        for expert, (place, name) in itertools.product(range(len(dense[key])), enumerate(names)):
            weight, bias = (dense[part][expert, ..., place :: len(names)] for part in (key, f"{key}_bias"))
            tensors, weight[:] = _random_layer(form, group_size, *weight.shape)
            packed |= {f"{block}.{expert}.{name}.{k}": t.contiguous() for k, t in {**tensors, "bias": bias}.items()}
    return {key: tensor.clone() for key, tensor in packed.items()}


def _own_stacks(dense, form, _):
    packed = (stacks.as_gpt_oss if form == "mxfp4" else stacks.as_modelopt)(dense, WRITERS[form])
    dense |= {key: tensor.contiguous() for key, tensor in dense.items()}
    return packed | {key: tensor for key, tensor in dense.items() if key.endswith("_proj_bias")}


def _random_layer(form, group_size, k, n):
    if form in WRITERS:
        tensors, exact = WRITERS[form].pack("", torch.randn(n, k) * 0.1)
        return tensors, exact.T
    is_v2 = form == "compressed-tensors"
    weight = random_weight(
        "awq" if form == "awq" else "gptq", k, n, group_size, act_order=form == "act-order", v2=is_v2
    )
    scales = weight.scales * 4  # so that the layers count for as much as the embedding
    if is_v2:
        tensors = {"packed": weight.qweight.T, "scale": scales.T, "zero_point": weight.zeros.T}
        tensors = {f"weight_{name}": tensor for name, tensor in {**tensors, "shape": torch.tensor([n, k])}.items()}
    else:
        tensors = {"qweight": weight.qweight, "qzeros": weight.zeros, "scales": scales, "g_idx": weight.g_idx}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}, weight.dense * 4


def trained(model):
    return {name: parameter for name, parameter in sorted(model.named_parameters()) if parameter.requires_grad}


def adapted(model, config):
    """With an adapter that is not the identity. Its values depend on its parameters' names alone."""
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(model, config)
    for name, parameter in trained(model).items():
        noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) * 0.05
        parameter.data = noise + (parameter.data if re.search("magnitude|ia3|lambda", name) else 0)
    return model.eval()


def logits(model, **options):
    with torch.no_grad():
        return model(input_ids=TOKENS, **options).logits


def gradients(model):
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    return torch.cat([p.grad.flatten() for p in trained(model).values() if p.grad is not None])


def assert_same(got, want, limit=1e-4):
    assert relative_error(got, want) < limit
