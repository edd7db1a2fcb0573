"""Times GPU work without the host in the way, and host work without the GPU."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    stream = torch.cuda.current_stream()
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    stream.synchronize()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    return graph


def replay_microseconds(graph: torch.cuda.CUDAGraph, replays: int = 7) -> float:
    """The median. The pause lets the clocks recover, so that no contender pays for the one before it."""
    time.sleep(0.05)
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(replays)]
    graph.replay()
    for start, end in events:
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3


def wall_seconds(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def use_capturable_stream() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())


def machine() -> str:
    import triton

    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
