"""Top-k and top-p without a sort leave the very tokens that transformers' own warpers leave."""

import functools

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from compat_patches.patches.transformers.generation import sampling
from tests.conftest import GPUS
from tests.loading.checkpoints import DEVICE

from .runs import eagerly, generate, load


@pytest.mark.parametrize(("k", "p", "least"), [(20, 0.8, 1), (50, 0.97, 1), (1, 0.5, 1), (256, 0.0, 2), (7, 0.31, 9)])
def test_the_same_tokens_are_left(k, p, least, monkeypatch):
    if not GPUS:  # as a GPU sorts a long row
        monkeypatch.setattr(torch, "sort", functools.partial(torch.sort, stable=True))
    scores = torch.randn(6, 151_936 if GPUS else 9001, generator=torch.Generator().manual_seed(k)) * 3
    scores[1], scores[2], scores[3] = scores[1].bfloat16(), scores[2].round(), scores[3].clamp(max=4.1)  # with ties
    scores[4, 5:], scores[5, 77] = -torch.inf, 200
    warpers, scores = [TopKLogitsWarper(k), TopPLogitsWarper(p, min_tokens_to_keep=least)], scores.to(DEVICE)
    (both,) = sampling.without_a_sort(warpers)
    got, expected = both(None, scores), warpers[1](None, warpers[0](None, scores))
    assert torch.equal(got[[0, 1, 2, 4, 5]], expected[[0, 1, 2, 4, 5]])
    assert (got[3] != expected[3]).sum() <= 1  # thousands tie there, and the sum of their probabilities is rounded


def test_a_seed_gives_the_same_text_and_nothing_is_sorted(tmp_path, monkeypatch):
    model, options = load(tmp_path, vocab_size=4160, num_hidden_layers=1), {"do_sample": True, "top_k": 5, "top_p": 0.7}
    torch.manual_seed(1)
    with eagerly():
        expected = generate(model, steps=4, **options).sequences
    torch.manual_seed(1)
    monkeypatch.setattr(torch, "sort", None)
    assert torch.equal(generate(model, steps=4, **options).sequences, expected)
