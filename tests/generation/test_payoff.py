"""Captures never make a script slower than eager steps would, by more than a little."""

import random

import pytest

from compat_patches.decoding import payoff
from compat_patches.decoding.payoff import Outlook, Payoff
from compat_patches.decoding.step import Step
from tests.patches.libraries import upstream

from .runs import PROMPT, check_eager, check_fast, generate, kept_steps

BREAK_EVEN = payoff.BREAK_EVEN


@pytest.fixture
def captures(graphs, monkeypatch):
    made, capture = [], Step.capture
    monkeypatch.setattr(payoff, "BREAK_EVEN", BREAK_EVEN)
    monkeypatch.setattr(Step, "capture", lambda *args: made.append(1) or capture(*args))
    return made


def ending_after(tokens):
    def stop(text, scores):
        return text[:, 0] * 0 + text.shape[1] >= PROMPT.shape[1] + tokens

    return {"steps": 256, "stopping_criteria": [stop]}


def test_a_single_short_call_takes_no_graph(model, captures):
    check_eager(model, f"takes {BREAK_EVEN} steps to pay", steps=5)


def test_short_answers_at_many_batch_sizes_take_only_the_first_graph(model, captures):
    for batch in range(1, 10):
        generate(model, PROMPT[:1].expand(batch, -1), **ending_after(2))
    assert len(captures) == 1


def test_short_calls_that_keep_coming_get_a_graph(model, captures):
    for _ in range(BREAK_EVEN // 2):
        generate(model, steps=3)
    assert not captures
    check_fast(model, steps=3)


@pytest.mark.parametrize(("tokens", "eager_prompts"), [(1, 3), (256, 12)])
def test_the_prompts_of_long_answers_wait_longer_for_a_graph(model, captures, monkeypatch, tokens, eager_prompts):
    monkeypatch.setattr(payoff, "PROMPT_PATIENCE", 3)
    for call in range(eager_prompts + 1):
        generate(model, **{**ending_after(1), "steps": tokens})
        assert len(captures) == (call == eager_prompts)


@pytest.mark.slow
def test_each_adapter_keeps_its_graph(model, captures, monkeypatch):
    monkeypatch.setattr(payoff, "BREAK_EVEN", 1)
    peft = upstream("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", config)
    for name in ("default", "other") * 2:
        model.set_adapter(name)
        check_fast(model.eval(), steps=2)
    assert len(captures) == 2


@pytest.mark.slow
def test_batch_sizes_share_a_buckets_graph(model):
    for batch in (5, 6, 5):
        check_fast(model, (PROMPT[:1] + PROMPT.new_tensor(range(batch))[:, None]) % 100, steps=2)
    assert len(kept_steps(model)) == 1


@pytest.mark.parametrize("seed", range(20))
def test_no_sequence_of_calls_costs_much_more_than_eager_steps(seed, captures):
    """The model changes at random, which retires its graphs. Costs are in eager steps."""
    draw, judge, graphs, cost, steps = random.Random(seed), Payoff(), set(), 0, 0
    lengths, keys, change = draw.choice([(1, 5), (BREAK_EVEN, BREAK_EVEN + 2), (1, 99)]), seed + 1, draw.random()
    for _ in range(200):
        key, length, is_sure = draw.randrange(keys), draw.randint(*lengths), draw.random() < 0.3
        graphs = set() if draw.random() < change else graphs
        for left in range(length, 0, -1):
            if key not in graphs and not judge.objection(key, Outlook(left if is_sure else 1, 256)):
                judge.captured(key)
                graphs.add(key)
                cost += BREAK_EVEN
            if key in graphs:
                judge.replayed()
            cost, steps = cost + (key not in graphs), steps + 1
        assert cost <= 1.1 * steps + 2 * BREAK_EVEN
