"""Tiny checkpoints on disk, with the logits of the dense model that their packed tensors stand for."""

import json
import re
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from compat_patches.patches.probes.conditions import best_device
from compat_patches.patches.probes.tiny import assert_logits, logits, tiny_model, write_checkpoint
from tests.patches.libraries import upstream

DEVICE = best_device()
ON_DISK = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], DEVICE)
ON_DISK["model.layers.1"] = "disk"


class Checkpoint(NamedTuple):
    folder: Path
    expected: torch.Tensor

    def load(self, **options):
        options = {"device_map": DEVICE, "torch_dtype": "auto", **options}
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder, **options)

    def check(self, model=None, limit=0.02, **options):
        model = model or self.load(**options)
        assert_logits(logits(model), self.expected, "the loaded model", limit)
        return model

    def check_saving(self, model, folder, **options):
        model.save_pretrained(folder, **options)
        saved = Checkpoint(folder, self.expected)
        written = saved.tensors()
        assert written.keys() == self.tensors().keys()
        for key, tensor in self.tensors().items():
            if written[key].dtype is torch.float32 and "scale" not in key:  # families keep some parameters so
                written[key] = written[key].to(tensor.dtype)
            assert (written[key].dtype, written[key].shape) == (tensor.dtype, tensor.shape), key
            assert torch.equal(bytes_of(written[key]), bytes_of(tensor)), key
        saved.check()

    def tensors(self):
        files = sorted(self.folder.glob("*.safetensors"))
        return {key: tensor.clone() for file in files for key, tensor in load_file(file).items()}

    @contextmanager
    def editing_tensors(self):
        tensors = self.tensors()
        yield tensors
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})

    @contextmanager
    def editing_config(self):
        config = json.loads((self.folder / "config.json").read_bytes())
        yield config
        (self.folder / "config.json").write_text(json.dumps(config))

    def from_quantized(self, method):
        """By AutoAWQ or auto-gptq. The latter finds a folder's settings only in a file of their own."""
        if method == "awq":
            options = {"fuse_layers": False, "device_map": {"": "cpu"}}
            return upstream("awq").AutoAWQForCausalLM.from_quantized(str(self.folder), **options)
        with self.editing_config() as config:
            own = {key: config["quantization_config"][key] for key in ("bits", "group_size")}
        (self.folder / "quantize_config.json").write_text(json.dumps({**own, "desc_act": False}))
        return upstream("auto_gptq").AutoGPTQForCausalLM.from_quantized(str(self.folder), device="cpu")

    def shard(self, suffix="safetensors"):
        tensors, safe = self.tensors(), suffix == "safetensors"
        (self.folder / "model.safetensors").unlink()
        base = "model" if safe else "pytorch_model"
        shard_of = {key: f"{base}-0000{number % 2 + 1}-of-00002.{suffix}" for number, key in enumerate(tensors)}
        for shard in set(shard_of.values()):
            held = {key: tensor for key, tensor in tensors.items() if shard_of[key] == shard}
            save_file(held, self.folder / shard, {"format": "pt"}) if safe else torch.save(held, self.folder / shard)
        (self.folder / f"{base}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))


def bytes_of(tensor):
    return tensor.flatten().view(torch.uint8)


def make(folder, method="awq", family="llama", **settings):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    return Checkpoint(folder, write_checkpoint(folder, method, family, **settings))


def make_with(writer, folder, family="llama", exact=None, ignore="lm_head", also=None, run=logits, **settings):
    """By one of tests/writers.py. `family` may be a model. `exact` is filled with each packed layer's weight."""
    model = tiny_model(family, **settings) if isinstance(family, str) else family
    model.half().save_pretrained(folder)
    checkpoint, exact, packed = Checkpoint(folder, None), {} if exact is None else exact, {}
    with checkpoint.editing_tensors() as dense:
        for key, tensor in dense.items():
            name, is_matrix = key.removesuffix(".weight"), tensor.dim() == 2 and not any(n % 32 for n in tensor.shape)
            if is_matrix and (re.search(r"\.\d+\.", name) or name == also) and ignore not in name:
                tensors, exact[name] = writer.pack(name, tensor)
                packed |= {f"{name}.{part}": value.contiguous() for part, value in tensors.items()}
                dense[key] = exact[name].float().contiguous()
            else:
                packed[key] = tensor
    expected = run(type(model).from_pretrained(folder, torch_dtype=torch.float32).float())
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    with checkpoint.editing_config() as config:
        config["quantization_config"] = writer.settings
    return Checkpoint(folder, expected)
