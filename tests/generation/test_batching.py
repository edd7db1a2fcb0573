"""Continuous batching, on transformers' own scheduler and paged cache."""

import gc
import threading
import time
import weakref

import pytest
import torch
import transformers

from compat_patches.graphs.model_state import ModelState
from compat_patches.kernels.device import gpu_info
from compat_patches.patches.transformers.generation import batching
from tests.conftest import GPUS
from tests.loading.checkpoints import DEVICE

from .runs import MOE, counting_replays, eagerly, last_step, load, load_kind, needs_transformers

pytestmark = [needs_transformers("5.17"), pytest.mark.usefixtures("prompts_at_once")]
LENGTHS, STEPS = ((70, 3, 18, 41, 1, 9), 24) if GPUS else ((19, 3, 6), 4)


def run_batch(model, **settings):
    """A batch is too small for all prompts, so one is read in pieces, and some while others decode."""
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    sizes = {page: 8, "num_blocks": 64, "max_batch_tokens": 48 if GPUS else 12, "return_logprobs": True, **settings}
    prompts = [torch.randint(3, 100, (length,)).tolist() for length in LENGTHS]
    config = transformers.GenerationConfig(max_new_tokens=STEPS, eos_token_id=-1, pad_token_id=0)
    results = model.generate_batch(prompts, config, transformers.ContinuousBatchingConfig(**sizes), progress_bar=False)
    assert [len(each.generated_tokens) for each in results.values()] == [STEPS] * len(prompts)
    errors = []
    for prompt, result in zip(prompts, results.values()):
        text = torch.tensor([prompt + result.generated_tokens], device=DEVICE)
        with eagerly(), torch.no_grad():
            alone = model(text[:, :-1]).logits[0, -STEPS:].float().log_softmax(-1).cpu()
        chosen = alone[range(STEPS), result.generated_tokens]
        errors += [(chosen - torch.tensor(result.logprobs)).abs() + alone.max(-1).values - chosen]
    assert torch.cat(errors).quantile(0.9) < 0.03  # a router may have tipped a near tie


@pytest.mark.parametrize("kind", ["dense", MOE])
def test_each_request_gets_what_it_gets_alone(tmp_path, kind, monkeypatch):
    outcomes, replayed = [], batching.Batches.replayed
    monkeypatch.setattr(batching.Batches, "replayed", lambda *args: outcomes.append(replayed(*args)) or outcomes[-1])
    run_batch(load_kind(tmp_path, kind))
    takes_prompts = gpu_info(torch.device(DEVICE)).capability >= (8, 0)  # else the first steps run eagerly
    assert len(outcomes) >= STEPS and None not in outcomes[0 if takes_prompts else 1 - STEPS :], last_step()


@pytest.mark.slow
def test_a_step_that_falls_back_gets_its_mask(model, monkeypatch):
    steps, hidden_states = [], batching.Batches._hidden_states
    monkeypatch.setattr(
        batching.Batches,
        "_hidden_states",
        lambda *args: steps.append(1) or (hidden_states(*args) if len(steps) % 2 else None),
    )
    run_batch(model)
    assert len(steps) > 2


def test_a_window_is_left_to_transformers(tmp_path):
    with counting_replays() as replays:
        run_batch(load(tmp_path, "mistral", sliding_window=16))
    assert not replays and "has a window" in last_step()


@pytest.mark.gpu
def test_transformers_own_graphs_are_left_to_it(model):
    with counting_replays() as replays:
        run_batch(model, use_cuda_graph=True)
    assert not replays


@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_its_cache_is_freed_and_the_collector_runs_only_if_that_takes_it(tmp_path, is_in_a_cycle, monkeypatch):
    model, caches, collections = load(tmp_path, num_hidden_layers=1), [], []
    layers_of, collect = batching._layers_of, gc.collect

    def noting(cache):
        cache.cycle = cache if is_in_a_cycle else None
        caches.append(weakref.ref(cache))
        return layers_of(cache)

    monkeypatch.setattr(batching, "_layers_of", noting)
    monkeypatch.setattr(gc, "collect", lambda: collections.append(collect()))
    config = transformers.GenerationConfig(max_new_tokens=2, eos_token_id=-1, pad_token_id=0)
    model.generate_batch([[5]], config, transformers.ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=8))
    assert caches[-1]() is None and len(collections) == is_in_a_cycle


@needs_transformers("5.27")
def test_experts_are_checked_for_a_new_request_and_after_a_pause(tmp_path, monkeypatch):
    model, checks, steps = load(tmp_path, num_hidden_layers=1), [], []
    replayed, config = batching.Batches.replayed, transformers.GenerationConfig(max_new_tokens=6, eos_token_id=-1)
    monkeypatch.setattr(ModelState, "are_experts_current", lambda state: checks.append(len(steps)) or True)

    def pause():
        with manager.pause():
            pass

    def step(*args):
        steps.append(1)
        if len(steps) == 3:
            threading.Thread(target=pause).start()
            while not manager.background_thread_status.is_pause_requested():
                time.sleep(0.001)
        return replayed(*args)

    monkeypatch.setattr(batching.Batches, "replayed", step)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=8)
    with model.continuous_batching_context_manager(config, continuous_batching_config=sizes) as manager:
        for _ in range(2):
            manager.add_request([5])
            assert manager.get_result(timeout=120).is_finished()
    assert checks == [4, 7]  # the first step has captured the graph
