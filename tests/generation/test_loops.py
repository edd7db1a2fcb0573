"""Beams, prompt lookup, assistants, guidance, and prompt and prefix tuning."""

import pytest
import torch

from compat_patches.decoding.step import Step
from compat_patches.patches.transformers.generation import cache_adapter, lookup
from tests.conftest import GPUS
from tests.patches.libraries import upstream

from .runs import (
    KINDS,
    PROMPT,
    assert_close,
    assert_same_logits,
    counting_replays,
    eager_run,
    eagerly,
    generate,
    last_step,
    load,
    load_kind,
    needs_transformers,
)

STEPS = 12 if GPUS else 4


def wandering(text, scores):
    """Makes the choice independent of rounding, and has the beams change places."""
    seeds = (text * torch.arange(1, text.shape[1] + 1, device=text.device)).sum(1, keepdim=True)
    return (
        -(seeds * 31 % 17)
        + ((seeds * 7919 + torch.arange(scores.shape[1], device=text.device) * 104729) % 10007).float() / -1000
    )


@pytest.fixture
def known_callbacks(monkeypatch):
    """This file's logits processors count as transformers' own."""
    from compat_patches.patches.transformers.generation import call

    monkeypatch.setattr(call, "PACKAGES", call.PACKAGES._replace(trusted=(*call.PACKAGES.trusted, "tests")))


def check_beams(model):
    options = {"prompt": PROMPT[:, :6], "steps": STEPS, "num_beams": 3, "logits_processor": [wandering]}
    options["output_scores"] = True  # transformers 4.46 tells the beams' origins only with them
    with counting_replays() as replays:
        out = generate(model, **options)
    assert len(replays) == STEPS - 1, last_step()
    with eagerly():
        expected = generate(model, **options)
    assert torch.equal(out.sequences, expected.sequences) and out.beam_indices[0].unique().numel() > 1
    assert_same_logits(out, expected)
    caches = [each.get("cache") or each.past_key_values for each in (out, expected)]
    assert_close(*(cache.layers[1].values[:, 0] if hasattr(cache, "layers") else cache[1][1][:, 0] for cache in caches))


@pytest.mark.parametrize("kind", KINDS)
def test_beams_are_reordered_without_a_copy_of_the_cache(tmp_path, kind, known_callbacks, monkeypatch):
    monkeypatch.setattr(cache_adapter, "_MIN_ROOM", 3)
    monkeypatch.setattr(cache_adapter, "_with_room", pytest.fail)
    check_beams(load_kind(tmp_path, kind))


@pytest.mark.gpu
def test_beams_with_a_users_callback_and_a_window(tmp_path):
    check_beams(load(tmp_path, "mistral", sliding_window=7))


def copying(text, scores):
    """Repeats the token that came four places earlier, but for every seventh."""
    token = text[:, -4:-3] + (text.shape[1] % 7 == 0)
    return torch.zeros_like(scores).scatter(1, token, 9.0)


def check_assisted(model, **options):
    prompt = torch.cat([PROMPT[:1, :4]] * 2, 1)
    with counting_replays() as replays:
        out = generate(model, prompt, 2 * STEPS, min_new_tokens=0, logits_processor=[copying], **options)
    assert "replayed" in last_step() and len(replays) > 1
    with eagerly():
        expected = generate(model, prompt, 2 * STEPS, min_new_tokens=0, logits_processor=[copying])
        logits = model(out.sequences[:, :-1]).logits[:, -2 * STEPS :].float()
    assert torch.equal(out.sequences, expected.sequences)
    assert_close(torch.stack(out.logits, 1).float(), logits)
    return replays


@needs_transformers("4.57")  # before, the logits that it returns are not those of the accepted tokens
@pytest.mark.usefixtures("prompts_at_once")
class TestDrafts:
    @pytest.mark.parametrize(
        ("family", "settings"),
        [
            pytest.param("llama", {}, marks=pytest.mark.gpu),
            pytest.param("mixtral", {}, marks=pytest.mark.gpu),
            pytest.param("mistral", {"sliding_window": 6}, marks=needs_transformers("5.17")),
        ],
    )
    def test_prompt_lookup_verifies_several_tokens_in_a_replay(
        self, tmp_path, family, settings, known_callbacks, monkeypatch
    ):
        copies, with_room = [], cache_adapter._with_room
        monkeypatch.setattr(cache_adapter, "_with_room", lambda *args: copies.append(1) or with_room(*args))
        replays = check_assisted(load(tmp_path, family, **settings), prompt_lookup_num_tokens=3)
        assert len(replays) < 2 * STEPS and len(copies) == 2 * 4  # in and out, for the keys and values of two layers

    def test_drafts_are_held_back_while_they_would_be_rejected(self, tmp_path, monkeypatch):
        """With a head of zeros the model writes token 0. Twice that is followed by a 7 in the first prompt."""
        model, widths, launch = load(tmp_path, num_hidden_layers=1), [], Step.launch
        model.lm_head.weight.data.zero_()
        model.get_input_embeddings().weight.data[0].normal_()
        monkeypatch.setattr(lookup, "PATIENCE", 3)
        monkeypatch.setattr(lookup, "RESTING_STRIDE", 1)
        monkeypatch.setattr(Step, "launch", lambda *args: widths.append(args[1].tokens.shape[1]) or launch(*args))
        for prompt, expected in (([0, 0, 7, 8], [4, 3, 3, 3, 3, 1, 1]), ([5, 6, 7, 8], [4, 1, 1, 1, 3, 1])):
            prompt, options = PROMPT.new_tensor([prompt]), {"min_new_tokens": 0, "prompt_lookup_num_tokens": 2}
            widths.clear()
            out = generate(model, prompt, 8, **options)
            assert widths == expected and out.sequences[0, 4:].tolist() == [0] * 8
            caches = [each.get("cache") or each.past_key_values for each in (out, eager_run(model, out, prompt))]
            assert_close(*(cache.layers[0].keys[:, 0] for cache in caches))

    def test_drafts_resume_although_few_are_looked_for(self, tmp_path, monkeypatch):
        model, widths, launch = load(tmp_path, num_hidden_layers=1), [], Step.launch
        model.lm_head.weight.data.zero_()
        model.get_input_embeddings().weight.data[0].normal_()
        monkeypatch.setattr(lookup, "PATIENCE", 1)
        monkeypatch.setattr(Step, "launch", lambda *args: widths.append(args[1].tokens.shape[1]) or launch(*args))
        out = generate(model, PROMPT.new_tensor([[5, 6, 7, 8]]), 14, min_new_tokens=0, prompt_lookup_num_tokens=2)
        assert widths[:9] == [4, *[1] * 8] and 3 in widths and out.sequences[0, 4:].tolist() == [0] * 14

    @pytest.mark.gpu
    def test_an_assistant_with_a_users_callback(self, tmp_path):
        assistant = load(tmp_path / "assistant", num_hidden_layers=1)
        assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
        check_assisted(load(tmp_path / "model"), assistant_model=assistant)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_guidance(tmp_path, kind):
    model = load_kind(tmp_path, kind)
    options = {
        "guidance_scale": 1.5,
        "negative_prompt_ids": PROMPT[:1, 3:7],
        "output_scores": True,
        "min_new_tokens": 0,
    }
    with counting_replays() as replays:
        out = generate(model, PROMPT[:1], 3, **options)
    assert len(replays) == 4 or not hasattr(out.get("cache") or out.past_key_values, "layers"), last_step()
    with eagerly():
        negative = (
            model(torch.cat([PROMPT[:1, 3:7], out.sequences[:, -3:-1]], 1)).logits[:, -3:].float().log_softmax(-1)
        )
    positive = torch.stack(eager_run(model, out, PROMPT[:1]).logits, 1).float().log_softmax(-1)
    assert_close(torch.stack(out.scores, 1), 1.5 * (positive - negative) + negative)


@needs_transformers("4.57")
@pytest.mark.parametrize("method", ["PromptTuningConfig", pytest.param("PrefixTuningConfig", marks=pytest.mark.gpu)])
def test_virtual_tokens(model, method):
    peft = upstream("peft")
    model = peft.get_peft_model(model, getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    with counting_replays() as replays:
        out = generate(model, steps=STEPS)
    assert len(replays) == STEPS - 1, last_step()
    assert_same_logits(out, eager_run(model, out))
