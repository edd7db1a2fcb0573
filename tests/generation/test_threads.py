"""Another thread never fails because of a capture, and none of its work gets into a graph."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.cuda import synchronize

from compat_patches.graphs import capture, driver
from tests.processes import in_fresh_process

from .runs import PROMPT, assert_same_logits, check_eager, check_fast, counting_replays, eager_run, generate, load

pytestmark = pytest.mark.gpu  # the interpreter is not thread-safe


def beside_captures(model, monkeypatch, work):
    """Calls `work` over and over in another thread, while each capture is held open for a while."""
    move_to, is_done = capture.Recorder.move_to, threading.Event()

    def lingering(recorder, device):
        is_new = recorder._open is None
        move_to(recorder, device)
        time.sleep(0.1 * is_new)

    def repeat():
        while not is_done.wait(0.001):
            work()

    work()
    monkeypatch.setattr(capture.Recorder, "move_to", lingering)
    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(repeat)
        try:
            for batch in (1, 2):
                check_fast(model, PROMPT[:batch], steps=5)
        finally:
            is_done.set()
    other.result()


def test_threads_share_a_model(model):
    prompts = [PROMPT[:, n:] for n in range(6)]
    with counting_replays() as replays, ThreadPoolExecutor(3) as threads:
        outs = list(threads.map(lambda prompt: generate(model, prompt, do_sample=True), prompts))
    assert len(replays) == sum(len(out.logits) - 1 for out in outs) and len(set(replays)) == 3
    for prompt, out in zip(prompts, outs):
        assert_same_logits(out, eager_run(model, out, prompt))


def test_it_draws_the_numbers_that_its_seed_gives(model, monkeypatch):
    drawn = []
    torch.cuda.manual_seed(5)
    beside_captures(model, monkeypatch, lambda: drawn.append(torch.randn(4, device="cuda")))
    torch.cuda.manual_seed(5)
    assert torch.equal(torch.stack(drawn), torch.stack([torch.randn(4, device="cuda") for _ in drawn]))


@pytest.mark.parametrize("call", [synchronize, torch.cuda.empty_cache, lambda: torch.ones(9, device="cuda").tolist()])
def test_it_may_wait_for_the_whole_device(model, monkeypatch, call):
    before = torch._C._cuda_synchronize
    beside_captures(model, monkeypatch, call)
    assert torch._C._cuda_synchronize is before


def test_its_streams_are_never_ours(model, monkeypatch):
    total, calls = torch.zeros((), device="cuda"), []
    synchronize()

    def add_on_every_stream():
        for stream in (torch.cuda.Stream() for _ in range(32)):
            assert stream.cuda_stream != driver.stream_of(total.device).cuda_stream
            with torch.cuda.stream(stream):
                calls.append(total.add_(1))
            stream.synchronize()

    beside_captures(model, monkeypatch, add_on_every_stream)
    assert total == len(calls)


def generate_with_another_allocator(folder):
    from pathlib import Path

    check_eager(load(Path(folder)), "cudaMallocAsync")


def test_cudas_own_allocator_gets_no_graph(tmp_path):
    variables = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "COMPAT_PATCHES_KERNELS": "triton"}
    in_fresh_process(generate_with_another_allocator, str(tmp_path), **variables)
