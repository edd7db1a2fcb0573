"""transformers.load-quantized over model families: load, generate, save, and load again."""

import copy
import pickle

import pytest
import torch
import transformers

from compat_patches.kernels.triton.moe import MoeKernel
from compat_patches.patches.probes.loading import load_with_ours
from compat_patches.patches.probes.tiny import TOKENS, logits, tiny_model

from .checkpoints import DEVICE, make

_DEEPSEEK = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
DENSE = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "phi3": {},  # fused projections
    "gemma2": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "gpt_neox": {},
}
MOE = {
    "mixtral": {},
    "qwen2_moe": {},
    "qwen3_moe": {},
    "olmoe": {},
    "phimoe": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 32, "use_mamba_kernels": False},
    "glm4_moe": _DEEPSEEK,
    "deepseek_v3": {**_DEEPSEEK, **_LATENT},
}


@pytest.mark.parametrize("family", [*DENSE, *MOE])
def test_a_family_loads_generates_and_saves_what_it_read(family, method, tmp_path):
    checkpoint = make(tmp_path / "read", method, family, **{**DENSE, **MOE}[family])
    model = checkpoint.check()
    prompt = TOKENS[:1, :6].to(DEVICE)
    assert model.generate(prompt, max_new_tokens=2, min_new_tokens=2, do_sample=False).shape == (1, 8)

    checkpoint.check_saving(model, tmp_path / "saved")


def test_a_packed_router(method, tmp_path):
    checkpoint = make(tmp_path, method, "mixtral", num_experts=32, num_local_experts=32, num_hidden_layers=1)
    assert any(key.endswith(".gate.qweight") for key in checkpoint.tensors())
    checkpoint.check()
    model = load_with_ours(tmp_path)  # no model that optimum has loaded can be pickled
    for duplicate in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert torch.equal(logits(duplicate), logits(model))


def test_unquantized_models_keep_their_experts(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "dense")
    before = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    make(tmp_path / "packed", "awq", "mixtral").check()
    after = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert list(after.state_dict()) == list(before.state_dict()) == list(tiny_model("mixtral").state_dict())
    assert torch.equal(logits(after), logits(before))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "glm4_moe"])
def test_experts_run_on_the_grouped_kernel_unless_it_is_off(family, method, tmp_path, patches, monkeypatch):
    settings = {**MOE[family], "first_k_dense_replace": 0} if family == "glm4_moe" else {}
    checkpoint = make(tmp_path, method, family, num_hidden_layers=1, **settings)
    calls, run = [], MoeKernel.run
    monkeypatch.setattr(MoeKernel, "run", lambda *args: calls.append(1) or run(*args))
    patches(COMPAT_PATCHES_KERNELS="triton")
    model = checkpoint.check(checkpoint.load()._apply(torch.clone))  # a memory map's tensors may not be aligned
    assert len(calls) == 1
    patches(COMPAT_PATCHES_DISABLE="transformers.grouped-experts")
    checkpoint.check(model)
    assert len(calls) == 1
