"""Graphs keep neither weights nor much memory of their own."""

import gc
import weakref

import pytest
import torch

from compat_patches.decoding import idle_steps
from tests.conftest import GPUS
from tests.loading.checkpoints import DEVICE

from .runs import PROMPT, check_fast, eagerly, generate, kept_steps, load, needs_transformers
from .test_set_ups import LINEAR_ATTENTION


@pytest.fixture
def without_the_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=pytest.mark.gpu)])
def test_del_frees_the_weights_at_once(tmp_path, family, route, without_the_collector, monkeypatch):
    model = load(tmp_path, family)
    gc.collect()
    generate(model, steps=3)
    mortals = [weakref.ref(each) for each in (model, *kept_steps(model), *model.parameters(), *model.buffers())]
    if not GPUS:  # a tape, unlike a graph, holds the tensors that it reads
        kept_steps(model)[0]._recording._actions.clear()
    del model
    assert not [type(each) for mortal in mortals if (each := mortal()) is not None]


@pytest.mark.gpu  # a tape would keep the old weights alive
def test_moving_the_model_frees_its_graphs_at_once(model, without_the_collector):
    generate(model, steps=2)
    pool = weakref.ref(model._decoding.runner.steps.pool)
    model.cpu()
    assert not kept_steps(model) and pool() is None


def test_only_so_many_graphs_are_kept(model, monkeypatch):
    monkeypatch.setattr(idle_steps, "_MAX_STEPS", 1)
    for batch in (1, 2):
        generate(model, PROMPT[:1].expand(batch, -1), steps=3)
    assert [len(step._logits) for step in kept_steps(model)] == [2]


@pytest.mark.slow
@needs_transformers("5.17")
def test_an_idle_graph_does_not_keep_a_large_recurrent_state(tmp_path, monkeypatch):
    model = load(tmp_path, "qwen3_next", **LINEAR_ATTENTION)
    check_fast(model, steps=2)
    (step,) = kept_steps(model)
    monkeypatch.setattr(idle_steps, "_MIN_BUDGET", step.nbytes + model._decoding.runner.steps.pool.nbytes)
    monkeypatch.setattr(idle_steps, "_SHARE_OF_MEMORY", 0)
    check_fast(model, steps=2)
    assert kept_steps(model) == [step]
    check_fast(model, PROMPT[:1].expand(5, -1), steps=2)
    assert not kept_steps(model)


@pytest.mark.gpu
def test_the_check_of_a_graph_does_not_double_the_cache(tmp_path):
    model = load(tmp_path, num_hidden_layers=24, num_key_value_heads=2, max_position_embeddings=4096)
    prompt = torch.randint(3, 100, (32, 2000), device=DEVICE)
    generate(model, prompt[:31, :4])

    def peak():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        generate(model, prompt, steps=3, output_logits=False)
        return torch.cuda.max_memory_allocated() - before

    model._decoding.runner.steps.clear()
    with eagerly():
        eager = peak()
    assert peak() < 1.1 * eager and model._decoding.status.is_replayed


def test_the_caches_room_gives_way_when_memory_is_short(model, monkeypatch):
    from compat_patches.patches.transformers.generation import cache_adapter

    rooms, with_room = [], cache_adapter._with_room
    monkeypatch.setattr(cache_adapter, "free_bytes", lambda device: 100)
    monkeypatch.setattr(cache_adapter, "_with_room", lambda tensor, room: rooms.append(room) or with_room(tensor, room))
    check_fast(model)
    assert max(rooms) == 1
