"""Families whose own code reads a layer's `weight`."""

import pytest
import torch
import transformers
from torch import nn

from compat_patches.patches.bitsandbytes.readers import layers_that_are_read
from compat_patches.patches.probes.bitsandbytes import load
from compat_patches.patches.probes.tiny import ROUNDING_NOISE, logits, tiny_model
from tests.conftest import GPUS

from .models import INT8, NF4, can_load, layers_of, quantized, saved, without_compiling, without_repacking

KERNELS, DTYPE = ({}, torch.float16) if GPUS else ({"COMPAT_PATCHES_KERNELS": "torch"}, torch.float32)
LATENT = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 32)
LONGCAT = {**LATENT, "num_layers": 1, "ffn_hidden_size": 64, "expert_ffn_hidden_size": 64, "moe_topk": 2}
FAMILIES = {
    "longcat_flash": ({**LONGCAT, "zero_expert_num": 28}, "router.classifier"),
    "mamba": ({"time_step_rank": 32, "num_hidden_layers": 1}, "mixer.dt_proj"),
}


@pytest.fixture(autouse=True)
def off_the_interpreter(patches):
    patches(**KERNELS, COMPAT_PATCHES_DISABLE="")
    with without_compiling():
        yield


def source_of(family, folder):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"needs {family}")
    return saved(folder / "dense", family, **FAMILIES[family][0])


def typical_error(model, dense):
    got, want = logits(model), logits(dense)
    return ((got - want).norm(dim=-1) / want.norm(dim=-1)).median()


@can_load
@pytest.mark.parametrize(("settings", "limit"), [(INT8, 0.05), (NF4, ROUNDING_NOISE)], ids=["int8", "nf4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_such_a_layer_stays_dense_also_in_a_save(family, settings, limit, tmp_path, patches):
    source, config = source_of(family, tmp_path), transformers.BitsAndBytesConfig(**settings)
    model = without_repacking(load(source, DTYPE, quantization_config=config))
    assert typical_error(model, load(source, DTYPE)) < limit
    assert layers_of(model) and not any(path.endswith(FAMILIES[family][1]) for path in layers_of(model))
    assert config.llm_int8_skip_modules is None

    model.save_pretrained(tmp_path / "saved")
    patches(**KERNELS, COMPAT_PATCHES_DISABLE="bitsandbytes.read-weights")
    assert torch.equal(logits(without_repacking(load(tmp_path / "saved", DTYPE))), logits(model))


@can_load
@pytest.mark.parametrize(("settings", "limit"), [(INT8, 0.05), (NF4, ROUNDING_NOISE)], ids=["int8", "nf4"])
def test_a_checkpoint_that_packs_it(settings, limit, tmp_path, patches):
    source = source_of("longcat_flash", tmp_path)
    patches(**KERNELS, COMPAT_PATCHES_DISABLE="bitsandbytes.read-weights")
    packed = quantized(source, settings, DTYPE)
    assert any(path.endswith("classifier") for path in layers_of(packed))
    packed.save_pretrained(tmp_path / "packed")
    patches(**KERNELS, COMPAT_PATCHES_DISABLE="")
    model = without_repacking(load(tmp_path / "packed", DTYPE))
    assert typical_error(model, load(source, DTYPE)) < limit
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(without_repacking(load(tmp_path / "again", DTYPE))), logits(model))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("multiplied", "cast_to", "placed", "guarded", "out_proj", "sometimes", "called"):
            self.add_module(name, nn.Linear(2, 2))
        self.blocks = nn.ModuleList([nn.Linear(2, 2)])
        self.called.weight.data.zero_()

    @property
    def dtype(self):
        return self.blocks[0].weight.dtype

    @torch.no_grad()
    def forward(self, x):
        x = self.cast_to(x.to(self.cast_to.weight.dtype)) @ self.multiplied.weight
        if self.guarded.weight.dtype != torch.int8:  # which does not guard against the uint8 of 4 bits
            x = x.to(self.guarded.weight.dtype)
        if self.training:
            x = x @ self.out_proj.weight
        x = x @ self.sometimes.weight if len(x) > 1 else x
        return self.called(x.to(self.placed.weight.device))


def test_which_reads_count():
    always = {"multiplied", "cast_to", "sometimes", "blocks.0"}
    assert layers_that_are_read(Reader(), 4).keys() == {*always, "guarded"}
    assert layers_that_are_read(Reader(), 8).keys() == {*always, "out_proj"}
    assert layers_that_are_read(nn.Sequential(nn.MultiheadAttention(2, 1)), 8).keys() == {"0.out_proj"}


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "mixtral", "bloom", "gpt_neox"])
def test_the_usual_families_keep_no_more_layers_dense(family):
    assert layers_that_are_read(tiny_model(family), 4).keys() <= {"lm_head", "embed_out"}
