"""The two libraries' own scripts behind one interface, and a reader for what they save that shares no code with us."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from compat_patches.patches.probes.conditions import best_device
from compat_patches.patches.probes.tiny import GROUP_SIZE, TOKENS, logits, tiny_tokenizer
from tests.patches.libraries import upstream

DEVICE = best_device()


class Awq:
    name = "awq"

    def __init__(self):
        self.auto = upstream("awq").AutoAWQForCausalLM

    def open(self, folder, group_size=GROUP_SIZE):
        self.settings = {"q_group_size": group_size, "w_bit": 4, "zero_point": True, "version": "GEMM"}
        return self.auto.from_pretrained(str(folder))

    def quantize(self, model, tokens=TOKENS, **options):
        model.quantize(tiny_tokenizer(), self.settings, tokens.tolist(), max_calib_seq_len=TOKENS.shape[1], **options)
        return model

    def load(self, folder):
        return self.auto.from_quantized(str(folder), fuse_layers=False)


class Gptq:
    name = "gptq"

    def __init__(self):
        self.library = upstream("auto_gptq")

    def open(self, folder, group_size=GROUP_SIZE):
        settings = self.library.BaseQuantizeConfig(bits=4, group_size=group_size, desc_act=True, damp_percent=0.1)
        return self.library.AutoGPTQForCausalLM.from_pretrained(str(folder), settings)

    def quantize(self, model, tokens=TOKENS):
        model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in tokens.tolist()], batch_size=2)
        return model

    def load(self, folder):
        return self.library.AutoGPTQForCausalLM.from_quantized(str(folder), device=DEVICE)


def dense_tensors(folder):
    """The checkpoint's tensors, with a weight for each packed layer, and its config without the settings."""
    (file,) = Path(folder).glob("*.safetensors")
    tensors, config = load_file(file), json.loads(Path(folder, "config.json").read_bytes())
    settings = config.pop("quantization_config")
    bits, offset = settings["bits"], settings.get("checkpoint_format") != "gptq_v2"
    for layer in [key.removesuffix("qweight") for key in tensors if key.endswith("qweight")]:
        words, zeros, scales = (tensors.pop(layer + name) for name in ("qweight", "qzeros", "scales"))
        if layer + "g_idx" in tensors:
            group = tensors.pop(layer + "g_idx").long()
            codes = _fields(words.T, bits, len(group)).T
            zeros = (_fields(zeros, bits, scales.shape[1]) + offset) % 2**bits
        else:
            group, places = torch.arange(len(words)) // GROUP_SIZE, (0, 4, 1, 5, 2, 6, 3, 7)
            codes, zeros = _nibbles(words, places), _nibbles(zeros, places)
        weight = (codes - zeros[group]) * scales[group].float()  # as GPT-2 stores it
        tensors[layer + "weight"] = (weight if config["model_type"] == "gpt2" else weight.T).contiguous()
    return tensors, config


def oracle_logits(folder, scratch):
    """Unpacks the checkpoint into a dense one, and runs that in float32."""
    tensors, config = dense_tensors(folder)
    scratch.mkdir()
    save_file(tensors, scratch / "model.safetensors", {"format": "pt"})
    (scratch / "config.json").write_text(json.dumps(config))
    return logits(transformers.AutoModelForCausalLM.from_pretrained(scratch, torch_dtype=torch.float32))


def _fields(words, bits, count):
    """The first `count` fields of each row, read as one stream of bits."""
    stream = (words[..., None] >> torch.arange(32) & 1).flatten(1)[:, : count * bits]
    return (stream.reshape(len(words), count, bits) << torch.arange(bits)).sum(-1)


def _nibbles(words, places):
    return torch.stack([words >> 4 * place & 15 for place in places], -1).flatten(-2)
