"""Rollouts in the middle of training, as TRL's GRPO makes them, and `generate` after it."""

import pytest
import torch
import transformers

from compat_patches.engine import messages
from compat_patches.graphs.model_state import ModelState
from tests.conftest import GPUS
from tests.loading.checkpoints import DEVICE
from tests.patches.libraries import upstream

from .runs import (
    KINDS,
    PROMPT,
    assert_same_logits,
    check_eager,
    check_fast,
    eager_run,
    generate,
    kept_steps,
    load,
    load_kind,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*checkpointing.* is deprecated")


def with_lora(model, **settings):
    peft = upstream("peft")
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM", **settings
    )
    return peft.get_peft_model(peft.prepare_model_for_kbit_training(model), config).train()


@pytest.mark.parametrize("kind", KINDS if GPUS else ["dense"])
def test_rollouts_see_each_optimizer_step_without_a_new_graph(tmp_path, kind):
    base = load_kind(tmp_path, kind)
    model, rollouts = with_lora(base), []
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.05)
    for _ in range(2):
        base.gradient_checkpointing_enable()
        base.enable_input_require_grads()
        model(PROMPT[:, :3], labels=PROMPT[:, :3]).loss.backward()
        optimizer.step()
        rollouts.append(generate(model, steps=3))
        assert base.is_gradient_checkpointing and base._decoding.status.is_replayed, base._decoding.status.reason
        assert_same_logits(rollouts[-1], eager_run(model.eval(), rollouts[-1]))
        model.train()
    assert len(kept_steps(base)) == 1 and (rollouts[0].logits[0] - rollouts[1].logits[0]).abs().max() > 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
def test_under_autocast(tmp_path, dtype, autocast):
    model = with_lora(load(tmp_path, method="gptq", options={"torch_dtype": dtype}))
    model.get_base_model().gradient_checkpointing_disable()
    with torch.autocast(DEVICE, autocast):
        check_fast(model, limit=0.06)


@pytest.mark.parametrize("rank", [8, pytest.param(2048, marks=pytest.mark.gpu)])
def test_a_scale_is_followed_without_a_new_graph_unless_pefts_own_code_applies_it(model, rank):
    base, model = model, with_lora(model, r=rank, lora_alpha=rank).eval()
    for scale in (1.0, 4):
        base.model.layers[1].self_attn.v_proj.set_scale("default", scale)
        check_fast(model, steps=2)
    assert len(kept_steps(base)) == 1 + (rank > 8)


@pytest.mark.gpu
def test_after_the_trainer(model, tmp_path):
    model, rows = with_lora(model), [{"input_ids": row, "labels": row} for row in PROMPT[:, :3].tolist()]
    settings = {"max_steps": 1, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "fp16": DEVICE != "cpu"}
    transformers.Trainer(model, transformers.TrainingArguments(str(tmp_path), **settings), train_dataset=rows).train()
    generate(model, steps=3)
    assert model.training and model.get_base_model()._decoding.status.is_replayed


@pytest.mark.slow
def test_a_forward_that_accelerate_has_wrapped_leaves_the_decoder_its_graph(model, monkeypatch):
    from accelerate.utils import convert_outputs_to_fp32

    checks, is_current = [], ModelState.is_current
    monkeypatch.setattr(ModelState, "is_current", lambda self: checks.append(1) or is_current(self))
    model.forward = convert_outputs_to_fp32(model.forward)
    check_fast(model, steps=3)
    check_fast(model, steps=3)
    assert len(checks) == 1
    model.register_forward_hook(lambda *_: None)  # which could change the decoder between steps
    check_fast(model, steps=3)
    assert len(checks) == 3


def test_a_hook_that_does_more_than_ask_for_a_gradient_is_run(model):
    def doubling(module, input, output):
        output.mul_(2)

    model.enable_input_require_grads()
    check_fast(model, steps=2)
    model.disable_input_require_grads()
    model.get_input_embeddings().register_forward_hook(doubling)
    check_eager(model, "has a hook", steps=2)


def test_an_active_dropout_runs_eagerly_and_the_user_is_told_once(model, monkeypatch):
    from compat_patches.decoding import status

    monkeypatch.setattr(messages, "_warned", set())
    monkeypatch.setattr(status, "_STEPS_BEFORE_A_WARNING", 3)
    model = with_lora(model, lora_dropout=0.1)
    with pytest.warns(RuntimeWarning, match=r"is an active dropout\. Call `model.eval\(\)`") as caught:
        for _ in range(3):
            generate(model, steps=3)
    assert sum("compat_patches" in str(each.message) for each in caught) == 1
    check_fast(model.eval(), steps=2)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"attention_dropout": 0.5}), ("stablelm", {"hidden_dropout": 0.5}), ("opt", {"dropout": 0.5})],
)
def test_other_noise_draws_the_same_numbers_as_without_us(tmp_path, family, settings):
    model, outs = load(tmp_path, family, **settings).train(), []
    for run in (lambda: generate(model, steps=3), lambda: eager_run(model, outs[0])):
        torch.manual_seed(0)
        outs.append(run())
    assert not model._decoding.status.is_replayed
    assert_same_logits(*outs)
