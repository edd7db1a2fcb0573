"""Whatever happens to a model between calls or during one, it behaves as it would without a graph."""

import functools

import pytest
import torch
import transformers

from tests.loading.checkpoints import DEVICE
from tests.patches.libraries import upstream

from .runs import (
    PROMPT,
    assert_same_logits,
    check_eager,
    check_fast,
    counting_replays,
    eager_run,
    eagerly,
    generate,
    last_fusion,
    load,
    needs_transformers,
)


def double_scales(model):
    model.model.layers[0].self_attn.k_proj.scales.mul_(2)


def replace_scales(model):
    layer = model.model.layers[0].mlp.up_proj
    layer.scales = layer.scales * 2


def replace_norm_data(model):
    model.model.norm.weight.data = torch.rand_like(model.model.norm.weight)


def move_and_return(model):
    model._apply(lambda tensor: tensor.cpu().clone().to(tensor.device))


def replace_activation(model):
    model.model.layers[1].mlp.act_fn = torch.nn.Tanh()


def change_a_setting(model):
    model.model.layers[0].input_layernorm.variance_epsilon = 0.1


@pytest.mark.parametrize(
    "change", [double_scales, replace_scales, replace_norm_data, move_and_return, replace_activation, change_a_setting]
)
def test_a_change_between_calls_is_followed(model, change):
    generate(model, steps=2)
    change(model)
    check_fast(model, steps=2)


@pytest.mark.slow
def test_a_changed_expert_is_followed(tmp_path):
    model = load(tmp_path, "mixtral")
    generate(model, steps=2)
    for name, layer in model.named_modules():
        if ".experts." in name and hasattr(layer, "scales"):
            layer.scales = layer.scales * 2
    check_fast(model, steps=2)


def test_an_expert_that_a_callback_changes_is_followed_at_the_next_step(tmp_path):
    model = load(tmp_path, "mixtral", num_hidden_layers=1)
    experts = [layer for name, layer in model.named_modules() if ".experts." in name]
    layers = {layer: layer.scales for layer in experts if hasattr(layer, "scales")}

    def change(text, scores):
        if text.shape[1] == PROMPT.shape[1] + 1:
            for layer, still_alive in layers.items():
                layer.scales = still_alive * 4
        return scores.index_fill(1, torch.tensor([7], device=scores.device), torch.inf)

    with counting_replays() as replays:
        out = generate(model, steps=4, logits_processor=[change])
    assert 0 < len(replays) < 3, "the step after the change must not be the old graph's"
    for layer, scales in layers.items():
        layer.scales = scales
    with eagerly():
        assert_same_logits(out, generate(model, steps=4, logits_processor=[change]))


def test_a_hook_sees_every_step(model):
    generate(model, steps=2)
    seen = []
    hook = model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: seen.append(out.shape[1]))
    check_eager(model, "model.layers.1.mlp has a hook", steps=3)
    assert seen == [PROMPT.shape[1], 1, 1] * 2
    hook.remove()
    check_fast(model, steps=2)


def test_a_hook_that_a_callback_adds_sees_the_next_step(model):
    seen = []

    def add_hook(text, scores):
        if text.shape[1] == PROMPT.shape[1] + 1:
            model.model.norm.register_forward_hook(lambda *_: seen.append(1))
        return scores

    out = generate(model, steps=4, logits_processor=[add_hook])
    assert len(seen) == 2
    assert_same_logits(out, eager_run(model, out))


def test_an_offloaded_model_runs_eagerly(tmp_path):
    rest = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), DEVICE)
    places = {"device_map": {**rest, "model.layers.1": "disk"}, "offload_folder": tmp_path / "offload"}
    check_eager(load(tmp_path / "model", options=places), "offloaded", steps=3)


@pytest.mark.slow
def test_an_unmerged_lora_and_its_toggles(model, route):
    peft = upstream("peft")
    config = peft.LoraConfig(r=8, target_modules=r".*_proj", init_lora_weights=False, task_type="CAUSAL_LM")
    plain = generate(model, steps=2)
    model = peft.get_peft_model(model, config).eval()
    adapted = check_fast(model)
    assert route == "general" or last_fusion().endswith("2 attention layers, 14 LoRA layers")
    assert (adapted.logits[0] - plain.logits[0]).abs().max() > 0.1
    with model.disable_adapter():
        assert_same_logits(check_fast(model, steps=2), plain)
    model.add_adapter("other", config)
    model.set_adapter("other")
    check_fast(model.eval(), steps=2)


@pytest.mark.parametrize(
    ("settings", "fused"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, "4 LoRA layers"),
        ({"target_modules": r".*_proj", "rank_pattern": {"k_proj": 4}, "use_rslora": True}, "14 LoRA layers"),
        pytest.param(
            {"target_modules": ["q_proj"], "lora_bias": True}, "2 attention layers", marks=needs_transformers("4.57")
        ),
    ],
)
def test_a_lora_with_a_twist_is_fused_rightly_or_not_at_all(model, settings, fused):
    peft = upstream("peft")
    check_fast(peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings)).eval(), steps=3)
    assert last_fusion().endswith(fused)


def test_a_step_begun_on_a_wrong_guess_is_run_again(model, monkeypatch):
    prepare = type(model).prepare_inputs_for_generation

    @functools.wraps(prepare)
    def with_another_token(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        return {**inputs, "input_ids": inputs["input_ids"] // 2}

    monkeypatch.setattr(type(model), "prepare_inputs_for_generation", with_another_token)
    check_fast(model)


def test_ctrl_c_leaves_the_cache_and_the_model_usable(model):
    cache, text = transformers.DynamicCache(), []

    def interrupt(tokens, scores):
        text[:] = [tokens]
        if tokens.shape[1] == PROMPT.shape[1] + 2:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        generate(model, past_key_values=cache, logits_processor=[interrupt])
    prompt = torch.cat([text[0], PROMPT[:, :2]], 1)
    resumed = generate(model, prompt, 2, past_key_values=cache)
    assert_same_logits(resumed, eager_run(model, resumed, prompt))
