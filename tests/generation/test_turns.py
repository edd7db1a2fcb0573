import itertools
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

from compat_patches.decoding import turns
from compat_patches.decoding.turns import Turns


def test_threads_step_in_long_turns_and_none_starves(monkeypatch):
    monkeypatch.setattr(turns, "time", types.SimpleNamespace(monotonic=lambda: len(steps) * turns._TURN / 32))
    line, steps, start = Turns(), [], threading.Barrier(3)

    def decode(name):
        start.wait()
        for _ in range(100):
            line.before_step(lambda: None)
            steps.append(name)
            time.sleep(0.0005)
        line.leave()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(decode, "abc"))
    assert 6 <= len(list(itertools.groupby(steps))) <= 20 and len(steps) == 300


def test_a_thread_that_waits_for_another_does_not_block_it(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE", 0.01)
    line, let_go = Turns(), []
    line.before_step(lambda: None)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(line.before_step, lambda: None).result(timeout=30)
    line.before_step(lambda: let_go.append(1))
    assert let_go
