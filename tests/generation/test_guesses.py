"""A step starts on a guess of its token, before the loop has chosen that."""

import pytest
import torch

from compat_patches.decoding.step import Step
from compat_patches.patches.probes.tiny import TOKENS
from compat_patches.patches.transformers.generation import guesses
from tests.loading.checkpoints import DEVICE

from .runs import STEPS, check_fast, generate, load


@pytest.fixture
def model(tmp_path):
    return load(tmp_path, num_hidden_layers=1)


@pytest.fixture
def launches(monkeypatch):
    """For each, how many tokens the loop had chosen."""
    from transformers import MaxLengthCriteria

    chosen, counts, launch, ask = [], [], Step.launch, MaxLengthCriteria.__call__
    monkeypatch.setattr(Step, "launch", lambda *args: counts.append(len(chosen)) or launch(*args))
    monkeypatch.setattr(MaxLengthCriteria, "__call__", lambda *args: chosen.append(1) or ask(*args))
    monkeypatch.setattr("compat_patches.patches.transformers.generation.call.is_foreign", lambda *_: False)
    return counts


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.3}])
def test_each_guess_is_right_also_for_a_text_that_has_ended(model, launches, options, monkeypatch):
    prompt, options = TOKENS[:2, :5].to(DEVICE), {"min_new_tokens": 0, "eos_token_id": 1, **options}
    with monkeypatch.context() as without:
        without.setattr(guesses.TokenGuesser, "guess", lambda *_: None)
        torch.manual_seed(0)
        options["eos_token_id"] = int(generate(model, prompt, 2, **options).sequences[0, -1])
        torch.manual_seed(0)
        expected, next_draw = generate(model, prompt, **options).sequences, torch.rand(1, device=DEVICE)
    launches.clear()
    torch.manual_seed(0)
    assert torch.equal(generate(model, prompt, **options).sequences, expected) and expected[0, -1] == 0
    assert torch.rand(1, device=DEVICE) == next_draw
    first = launches[0]
    assert launches == [first, *range(first, first + len(launches) - 1)] and len(launches) > 2


def test_after_a_wrong_guess_it_waits_for_the_loops_choice(model, launches, monkeypatch):
    right = guesses.best_tokens
    monkeypatch.setattr(guesses, "best_tokens", lambda *args: (None, right(*args)[1] ^ 1))
    check_fast(model)
    assert launches == [1, 1, *range(2, STEPS)]
