"""Tiny checkpoints on disk, with the logits of the dense model that their packed tensors stand for."""

import json
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from compat_patches.patches.probes.conditions import best_device
from compat_patches.patches.probes.tiny import assert_logits, logits, write_checkpoint

DEVICE = best_device()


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

    def shard(self, suffix="safetensors"):
        tensors, safe = self.tensors(), suffix == "safetensors"
        (self.folder / "model.safetensors").unlink()
        base = "model" if safe else "pytorch_model"
        shard_of = {key: f"{base}-0000{number % 2 + 1}-of-00002.{suffix}" for number, key in enumerate(tensors)}
        for shard in set(shard_of.values()):
            held = {key: tensor for key, tensor in tensors.items() if shard_of[key] == shard}
            save_file(held, self.folder / shard, {"format": "pt"}) if safe else torch.save(held, self.folder / shard)
        (self.folder / f"{base}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))


def make(folder, method="awq", family="llama", **settings):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    return Checkpoint(folder, write_checkpoint(folder, method, family, **settings))
