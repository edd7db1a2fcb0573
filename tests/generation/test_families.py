"""Each family, with its twist, gets the eager model's logits from both routes."""

import pytest
import transformers

from tests.conftest import GPUS

from .runs import HAS_ATTENTION_INTERFACE, check_eager, check_fast, last_fusion, load

IS_V5 = transformers.__version__ >= "5"
WINDOW = {"sliding_window": 12}  # which the text outgrows at its second step


def rope(**settings):
    return {"rope_parameters": {"rope_theta": 1e4, **settings}} if IS_V5 else {"rope_scaling": settings}


LONG_ROPE = {
    "original_max_position_embeddings": 64,
    **rope(**{"rope_type" if IS_V5 else "type": "longrope"}, short_factor=[1.0] * 16, long_factor=[4.0] * 16),
}
# A case is a family, its settings, and how many norms, MLPs and attention layers are fused, where releases agree.
FAMILIES = {
    "llama": ("llama", {}, (5, 2, 2)),
    "llama-bias": ("llama", {"attention_bias": True, "mlp_bias": True}, (5, 2, 2)),
    "llama-relu": ("llama", {"hidden_act": "relu"}, (5, 0, 2)),
    "dynamic-rotary": ("llama", {"max_position_embeddings": 12, **rope(rope_type="dynamic", factor=4.0)}, (5, 2, 2)),
    "mistral-window": ("mistral", WINDOW, (5, 2, 2)),
    "qwen2": ("qwen2", {}, (5, 2, 2)),
    "qwen3": ("qwen3", {}, (9, 2, 2)),
    "mixtral": ("mixtral", {}, (5, 0, 2)),
    "qwen2-moe": ("qwen2_moe", {}, (5, 2, 2)),
    "qwen3-moe": ("qwen3_moe", {"norm_topk_prob": True}, (9, 0, 2)),
    "gemma": ("gemma", {}, (5, 2, 2)),
    "gemma2-caps": ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, **WINDOW}, (9, 2, 2)),
    "gemma3": ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}, (13, 2, 2)),
    "phi3": ("phi3", {}, (5, 2, 2)),
    "phi3-longrope": ("phi3", LONG_ROPE, (5, 2, 2)),
    "granite-scaled-residuals": ("granite", {"residual_multiplier": 0.3, "attention_multiplier": 0.1}, (5, 2, 2)),
    "olmo2-norms-across-heads": ("olmo2", {}, (9, 2, 2)),
    "olmo-clipped": ("olmo", {"clip_qkv": 0.5}, (0, 2, 0)),
    "cohere-interleaved-rotary": ("cohere", {}, (0, 2, 2)),
    "stablelm-partial-rotary": ("stablelm", {}, (0, 2, 2)),
    "smollm3-layers-without-rotary": ("smollm3", {"no_rope_layers": [1, 0]}, (5, 2, 2)),
    "gpt-neox": ("gpt_neox", {}, (0, 0, 0)),
}
# The interpreter is slow, and the fused route runs all of the general one's code.
ALSO_GENERAL = FAMILIES if GPUS else ("llama", "dynamic-rotary", "gemma3")
RUNS = [*(("fused", case) for case in FAMILIES), *(("general", case) for case in ALSO_GENERAL)]
EAGER_BEFORE_4_48 = {"gemma2-caps": "its cache is a HybridCache", "phi3-longrope": "reads a value on the host"}


@pytest.mark.parametrize(("route", "case"), RUNS, indirect=["route"])
def test_a_family_gets_the_eager_logits(tmp_path, case, route):
    family, settings, fused = FAMILIES[case]
    options = {"attn_implementation": "eager"} if family == "gemma2" else {}  # sdpa ignores the cap
    model = load(tmp_path, family, options=options, **settings)
    if case in EAGER_BEFORE_4_48 and not HAS_ATTENTION_INTERFACE:
        check_eager(model, EAGER_BEFORE_4_48[case])
        return
    check_fast(model)
    if route == "fused":
        assert last_fusion().startswith("the last graph fused {} norms, {} MLPs, {} attention layers".format(*fused))
