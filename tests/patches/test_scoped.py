"""A change that lasts for one call is gone when the last of several overlapping calls ends."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from compat_patches.patches._shared.scoped import substituted
from compat_patches.patches.probes.tiny import assert_logits, logits, write_checkpoint

from .libraries import upstream


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_calls_may_end_in_any_order(order):
    owner = SimpleNamespace(present="own")
    calls = [substituted(owner, present=number, absent=number) for number in range(3)]
    for call in calls:
        call.__enter__()
    for done, number in enumerate(order):
        assert owner.present == owner.absent == max(order[done:])
        calls[number].__exit__(None, None, None)
    assert vars(owner) == {"present": "own"}


def test_two_overlapping_loads_each_get_their_model_and_leave_nothing(patches, tmp_path, monkeypatch):
    patches(COMPAT_PATCHES_KERNELS="torch")
    base, auto = upstream("awq.models.base"), upstream("awq").AutoAWQForCausalLM
    family = upstream("awq.models.llama").LlamaAWQForCausalLM
    folders = [tmp_path / "one layer", tmp_path / "two layers"]
    expected = [write_checkpoint(folder, num_hidden_layers=n) for n, folder in enumerate(folders, 1)]
    entered, ended, load_config = [threading.Event(), threading.Event()], threading.Event(), family._load_config

    def meet(self, path, *args, **kwargs):
        """The first call to begin is the first to end, and the second waits inside its scopes meanwhile."""
        number = [str(folder) for folder in folders].index(path)
        entered[number].set()
        assert (ended if number else entered[1]).wait(100)
        return load_config(self, path, *args, **kwargs)

    monkeypatch.setattr(family, "_load_config", meet)
    before = dict(vars(family)), base.get_best_device
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(auto.from_quantized, str(folders[0]))
        assert entered[0].wait(100)
        second = pool.submit(auto.from_quantized, str(folders[1]))
        first.add_done_callback(lambda _: ended.set())
    assert (dict(vars(family)), base.get_best_device) == before
    for load, want in zip((first, second), expected):
        assert_logits(logits(load.result().model), want, "the model")
