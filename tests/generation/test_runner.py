"""A loop of our own drives the runner: ragged batches of several tokens, over a paged KV cache."""

import random

import pytest
import torch

from compat_patches.decoding import payoff
from compat_patches.decoding.batch import Batch, bucket
from compat_patches.decoding.kv_cache import KVCache
from compat_patches.decoding.runner import Runner
from compat_patches.decoding.status import Options
from compat_patches.graphs.reason import Reason
from compat_patches.kernels.triton.attention.table import NO_WINDOW, LayerCache
from compat_patches.patches.transformers.generation.frontend import TransformersFrontend
from tests.loading.checkpoints import DEVICE

from .runs import load


def empty_cache(layers, heads, width, sequences, page, window=NO_WINDOW, dtype=torch.float16, blocks=24):
    shape = (2, blocks, heads, page or 32, width)
    tensors = [torch.full(shape, torch.nan, dtype=dtype, device=DEVICE) for _ in range(layers)]
    return KVCache({number: LayerCache(*both, window) for number, both in enumerate(tensors)}, sequences, page)


@pytest.mark.slow
@pytest.mark.parametrize("is_captured", [True, False])
@pytest.mark.parametrize(("family", "page"), [("llama", 4), ("llama", 0), ("mistral", 4), ("mixtral", 4)])
def test_append_truncate_and_reorder_give_each_texts_own_logits(tmp_path, monkeypatch, family, page, is_captured):
    monkeypatch.setattr(payoff.Payoff, "objection", lambda *_: None if is_captured else Reason("the test says so"))
    window = {"sliding_window": 4} if family == "mistral" else {}
    model = load(tmp_path, family, num_hidden_layers=1, num_key_value_heads=1, **window)
    config, texts = model.config, [[], [], []]
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache = empty_cache(1, 1, width, 3, page, window.get("sliding_window", NO_WINDOW))
    addresses = [layer.keys.data_ptr() for layer in cache.layers.values()]
    runner, results = Runner(TransformersFrontend(model), Options(fuse=True)), []

    def step(*counts):
        tokens = torch.randint(3, 100, (len(counts), max(counts)), device=DEVICE)
        logits = session.forward(Batch(tokens, counts), cache)
        assert runner.status.is_replayed == is_captured, runner.status.reason
        for text, row, own, count in zip(texts, tokens.tolist(), logits, counts):
            text += row[:count]
            results.append((list(text), own[:count]))  # a later step must not overwrite them

    with runner.session(model) as session:
        step(3, 1, 2)
        step(3, 2, 0)
        cache.truncate([6, 2, 2])
        del texts[1][2:]
        cache.reorder([1, 1, 0])
        texts[:] = [list(texts[old]) for old in (1, 1, 0)]
        step(1, 1, 1)
        step(1, 1, 1)
    assert len(runner.steps._kept) == 2 * is_captured
    assert addresses == [layer.keys.data_ptr() for layer in cache.layers.values()]
    for text, got in results:
        with torch.no_grad():
            want = model(torch.tensor([text], device=DEVICE)).logits[0, len(text) - len(got) :].float()
        assert all((got.float() - want).norm(dim=-1) < 0.01 * want.norm(dim=-1))


@pytest.mark.parametrize("page", [0, 1, 4])
@pytest.mark.parametrize("seed", range(3))
def test_the_cache_holds_what_plain_lists_would(page, seed):
    draw, lists = random.Random(seed), [[], []]
    cache = empty_cache(1, 1, 8, 2, page, dtype=torch.float32, blocks=160)
    for _ in range(40):
        if (choice := draw.random()) < 0.5 and max(map(len, lists)) < 26:
            counts, new = [draw.randrange(6) for _ in lists], torch.randn(len(lists), 1, 5, 8, device=DEVICE)
            cache.reserve(counts)
            cache.write(0, new, -new, counts)
            cache.advance(counts)
            lists = [own + row[0, :count].tolist() for own, row, count in zip(lists, new, counts)]
        elif choice < 0.75:
            lists = [own[: draw.randint(len(own) // 2, len(own))] for own in lists]
            cache.truncate(list(map(len, lists)))
        else:
            cache.reorder(order := draw.choices(range(len(lists)), k=draw.randint(1, 5)))
            lists = [lists[old] for old in order]
        keys, values = cache.read(0)
        assert [row[0, row.shape[1] - len(own) :].tolist() for row, own in zip(keys, lists)] == lists
        assert torch.equal(values, -keys)


def test_a_full_cache_and_a_batch_that_does_not_fit_are_refused_with_nothing_lost(model):
    cache = empty_cache(1, 1, 8, 2, page=4, blocks=3)
    cache.reserve([4, 4])
    cache.advance([4, 4])
    with pytest.raises(MemoryError, match="too few free blocks for 2 more tokens"):
        cache.reserve([1, 1])
    with pytest.raises(ValueError, match="cannot be truncated"):
        cache.truncate([5, 1])
    session, tokens = Runner(TransformersFrontend(model), Options()).session(model), torch.ones(2, 1).long()
    for batch in (Batch(tokens[:1]), Batch(tokens, [1, 2]), Batch(tokens, mask=torch.ones(2, 4))):
        with pytest.raises(ValueError, match="tokens"):
            session.forward(batch, cache)
    assert (cache.lengths, cache.blocks) == ([4, 4], [[0], [1]])


def test_buckets():
    assert sorted(set(map(bucket, range(1, 130)))) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144]
