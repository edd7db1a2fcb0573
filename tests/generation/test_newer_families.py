"""Hybrids, latent attention, sinks, routers and pictures, over a long text with padding and a second turn."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode

from compat_patches.decoding.agreement import TOP_K
from compat_patches.decoding.fusion import dense
from compat_patches.kernels.device import gpu_info
from compat_patches.kernels.triton.attention.launch import has_latent_attention
from compat_patches.kernels.triton.delta_rule import chunks, convolution
from compat_patches.patches.probes.tiny import TOKENS
from tests.conftest import GPUS
from tests.loading.checkpoints import DEVICE

from .any_family import packed_model, with_picture
from .runs import (
    PROMPT,
    assert_close,
    check_eager,
    check_fast,
    counting_replays,
    eager_run,
    eagerly,
    generate,
    last_fusion,
    last_step,
    needs_transformers,
)

pytestmark = needs_transformers("5.17")

STEPS = 300 if GPUS else 2
ROPE = {"rope_type": "default", "rope_theta": 1e4}
LATENT = {"qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 3}
GROUPS = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
GEMMA_MOE = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64}
GEMMA_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
# A case is a family, its settings, and some of what must be fused.
CASES = {
    "qwen3.5": ("qwen3_5_text", {}, "1 attention layers, 1 gated delta layers"),
    "qwen3.5-moe": ("qwen3_5_moe_text", {}, "1 gated delta layers, 2 routers, 2 shared experts"),
    "qwen3.5-packed-gates": (
        "qwen3_5_text",
        {"linear_num_key_heads": 8, "linear_num_value_heads": 32},
        "1 gated delta",
    ),
    "qwen3-next": ("qwen3_next", {}, "1 attention layers, 1 gated delta layers, 2 routers"),
    "glm-4.7-flash": ("glm4_moe_lite", LATENT, "2 latent attention layers, 1 routers, 1 shared experts"),
    "deepseek-v3": (
        "deepseek_v3",
        {**LATENT, **GROUPS, "dense": "kv_b_proj"},
        "2 latent attention layers, 1 routers, 1 shared experts",
    ),
    "deepseek-v2": ("deepseek_v2", {"q_lora_rank": None, "num_experts_per_tok": 2}, "2 latent attention layers"),
    "gpt-oss": ("gpt_oss", {}, "2 attention layers, 2 routers"),
    "gemma-4": ("gemma4_text", {"global_head_dim": 64, **GEMMA_MOE, **GEMMA_KEYS}, "2 attention layers, 2 routers"),
    "minimax-m2": ("minimax_m2", {}, "2 attention layers, 2 routers"),
    "ministral-3": (
        "ministral3",
        {"rope_parameters": {**ROPE, "llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 4}},
        "2 attention layers",
    ),
}
ONLY_ON_A_GPU = (
    "qwen3.5",
    "qwen3.5-packed-gates",
    "glm-4.7-flash",
)  # the interpreter is slow, and others run their code


class NearTies(TorchFunctionMode):
    """Finds the steps in which rounding could tip a router's choice, for each sequence."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def begin_step(self, model, args, kwargs):
        self.steps.append(torch.zeros(len(kwargs["input_ids"]), dtype=torch.bool))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in TOP_K and args[0].dim() == 2 and (k := result[1].shape[1]) < args[0].shape[1]:
            scores = (
                args[0].view(len(self.steps[-1]), -1, args[0].shape[1])[:, -1].float().cpu().sort(descending=True)[0]
            )
            self.steps[-1] |= scores[:, k - 1] - scores[:, k] < 0.004 * (scores[:, 0] - scores[:, k]).maximum(
                scores[:, k].abs()
            )
        return result


def skip_before_ampere():
    if not has_latent_attention(gpu_info(torch.empty(0, device=DEVICE).device)):
        pytest.skip("latent attention runs eagerly before Ampere")


def check_every_step(model, prompt, steps, cache=None, **options):
    """The eager model goes on from its own cache, so that an error in ours shows in the next turn."""
    own, eagers = ({"past_key_values": each} for each in cache) if cache else ({}, {})
    with counting_replays() as replays:
        out = generate(model, prompt, steps, **options, **own)
    assert len(replays) >= steps - 1, last_step()
    plainly = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)  # cuDNN would plan for each length
    with plainly, NearTies() as ties, model.register_forward_pre_hook(ties.begin_step, with_kwargs=True):
        eager = eager_run(model, out, prompt, **options, **eagers)
    got, expected = (torch.stack(each.logits).float().cpu() for each in (out, eager))
    errors, is_tied = (got - expected).norm(dim=-1) / expected.norm(dim=-1), torch.stack(ties.steps)
    # A tie that does tip changes its token's keys too, and the later steps attend to those.
    follows_a_tip = (is_tied & (errors > 0.015)).cumsum(0) > 0
    assert (errors < torch.where(follows_a_tip, 0.05, 0.015))[~is_tied].all() and errors.isfinite().all()
    assert steps < 30 or is_tied.float().mean() < 0.3
    return out.sequences, (out.past_key_values, eager.past_key_values)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if GPUS or case not in ONLY_ON_A_GPU])
def test_a_padded_batch_and_its_second_turn_get_the_eager_logits(case):
    family, settings, fused = CASES[case]
    if "latent" in fused:
        skip_before_ampere()
    model, prompt = packed_model(family, **copy.deepcopy(settings)), TOKENS[:, :11].to(DEVICE)
    mask = (torch.arange(11) >= torch.tensor([[0], [4]])).long().to(DEVICE)
    text, caches = check_every_step(model, prompt * mask, STEPS, attention_mask=mask)
    assert fused in last_fusion()

    if not GPUS and case not in ("qwen3.5-moe", "deepseek-v3"):
        return
    text = torch.cat([text, prompt[:, :5]], 1)
    mask = torch.nn.functional.pad(mask, (0, STEPS + 5), value=1)
    check_every_step(model, text, max(STEPS // 10, 2), caches, attention_mask=mask)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt-oss", "ministral-3", "gated"] if GPUS else ["gated"])
def test_a_prompts_graph_has_the_twists_too(case, prompts_at_once):
    family, settings, _ = CASES.get(case, ("qwen3_5_text", {"layer_types": ["full_attention"] * 2}, ""))
    model, prompt = packed_model(family, **copy.deepcopy(settings)), TOKENS[:1].to(DEVICE)
    model.model._is_stateful = False
    with torch.no_grad(), counting_replays() as replays:
        got = model(prompt).logits
        assert replays and "2 attention layers" in last_fusion(), last_step()
        with eagerly():
            assert_close(got, model(prompt).logits, 0.015)


def test_a_hybrids_prompt_runs_on_our_kernels_and_a_dense_ones_does_not(monkeypatch):
    calls = []
    for module, name in ((chunks, "delta_rule"), (convolution, "convolved")):
        own = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, own=own, name=name: calls.append(name) or own(*args))
    generate(packed_model("qwen3_5_text", dense="."), steps=1)
    assert not calls
    check_fast(packed_model("qwen3_5_text"), TOKENS.flatten()[None].to(DEVICE), steps=2)
    assert {*calls} == {"convolved", "delta_rule"}


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "qwen3_5"] if GPUS else ["qwen3_vl"])
def test_the_steps_after_a_picture_are_replayed(family):
    model = packed_model(family)
    prompt, picture = with_picture(model, PROMPT)
    check_every_step(model, prompt, STEPS, **picture)
    assert "attention layers" in last_fusion() and " 0 attention" not in last_fusion()


def test_dense_attention_beside_packed_experts(monkeypatch):
    widths, launch = [], dense.dense_token
    monkeypatch.setattr(dense, "FEWEST_WEIGHTS", 64 * 64)
    monkeypatch.setattr(
        dense, "dense_token", lambda x, weights, biases: widths.append(len(weights)) or launch(x, weights, biases)
    )
    check_every_step(packed_model("gpt_oss", dense="self_attn"), PROMPT[:1], STEPS // 10 + 2)
    assert {*widths} == {1, 3}


@pytest.mark.slow
def test_an_adapter_on_the_latent_weights_takes_part():
    skip_before_ampere()
    peft, model = pytest.importorskip("peft"), packed_model("glm4_moe_lite", **LATENT, mlp_layer_types=["dense"] * 2)
    model.add_adapter(
        peft.LoraConfig(r=4, lora_alpha=16, target_modules=["kv_b_proj", "q_a_proj"], init_lora_weights=False)
    )
    check_fast(model.eval(), steps=3)
    assert "2 latent attention layers" in last_fusion()


def test_an_adapter_on_a_routers_weight_is_never_skipped():
    peft, model = pytest.importorskip("peft"), packed_model("mixtral", num_hidden_layers=1)
    model.add_adapter(
        peft.LoraConfig(
            r=4, lora_alpha=64, target_modules=[], target_parameters=["gate.weight"], init_lora_weights=False
        )
    )
    check_fast(model.eval(), PROMPT[:1], 3)


@pytest.mark.slow
def test_a_layer_that_computes_something_else_keeps_its_own_code():
    model = packed_model("qwen3_5_moe_text")
    model.model.layers[0].linear_attn.norm.activation = "relu"
    check_fast(model, steps=3)
    assert "gated delta" not in last_fusion()


@needs_transformers("5.27")  # before, its own mask does not fit
def test_a_layer_that_runs_twice_on_one_cache_is_not_replayed():
    model = packed_model("llama", num_hidden_layers=1)
    model.model.layers.append(model.model.layers[0])
    model.config.num_hidden_layers = 2
    check_eager(model, "appends to its KV cache twice", steps=2)


def test_a_hybrid_is_spared_the_walk_through_its_packed_experts(monkeypatch):
    """Its convolutions' weights have three dimensions, as dense experts do."""
    model = packed_model("qwen3_5_moe_text")
    if not hasattr(model, "_optimize_model_for_decode"):
        pytest.skip("this release of transformers makes no such walk")
    walks = []
    monkeypatch.setattr(type(model), "_optimize_model_for_decode", lambda _: walks.append(1) or nullcontext())
    generate(model, steps=1)
    assert not walks
