"""Records a function's GPU work as CUDA graphs, and replays it.

A graph belongs to one GPU and cannot wait for the host. So a recording is a list of actions: graphs, and between them
what must run eagerly, such as a copy to another GPU. A model on one GPU usually gives a single graph.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from . import driver
from .pool import MemoryPool
from .reason import Reason

Action = Callable[[], object]

_turn = threading.RLock()
# torch allocates cuBLAS's workspace at a stream's first product, and all graphs captured there share it. torch.compile
# frees it at any time. In a pool that lasts and serves nothing else, it stays safe to use.
_workspaces = MemoryPool()


def obstacle(device: torch.device) -> Reason | None:
    """Why work on this device cannot be captured, if so."""
    if device.type != "cuda":
        return Reason(f"it has weights on {device}, and graphs need an NVIDIA GPU")
    if (allocator := torch.cuda.get_allocator_backend()) != "native":  # the others have no private pools
        return Reason(
            f"PYTORCH_CUDA_ALLOC_CONF selects the allocator {allocator}, and graphs need the native one",
            f"Take `backend:{allocator}` out of that variable.",
        )
    return None


@contextmanager
def exclusive() -> Iterator[None]:
    """Enter before the warm-up for a capture. Captures take turns, and other threads' device-wide calls wait for them.

    CUDA fails such a call, and the capture with it, whichever thread makes it. The warm-up gives those that are
    already under way the time to end.
    """
    owner, names = torch_internals.device_wide_calls()
    with _turn, ExitStack() as restoring:
        for name in names:
            restoring.callback(setattr, owner, name, function := getattr(owner, name))
            setattr(owner, name, functools.partial(_between_captures, function))
        yield


def fence(devices: Sequence[torch.device]) -> Action:
    """What this returns queues a stream's later work behind all that the current streams have been given so far."""
    events = [(each, torch.cuda.current_stream(each).record_event()) for each in devices if each.type == "cuda"]

    def wait() -> None:
        for device, event in events:
            torch.cuda.current_stream(device).wait_event(event)

    return wait


class Recording:
    def __init__(self, actions: Sequence[Action], devices: Sequence[torch.device], pool: MemoryPool) -> None:
        self._actions, self._devices, self._streams = actions, devices, list(map(driver.stream_of, devices))
        self._pool = pool  # which its graphs work in

    def launch(self, copy_out: Action) -> Action:
        """Queues a replay behind the caller's work so far. `copy_out` must take the results out of the shared pool.

        Call what this returns to queue the caller's later work behind the replay. Until then the caller can read a
        result of its own without waiting for the replay.
        """
        with driver.lock, _switched_to(self._streams):
            for action in (*self._actions, copy_out):
                action()
            return fence(self._devices)


class Recorder:
    """A context, within `exclusive`. The work is also done once, since an eager action needs real inputs."""

    def __init__(self, devices: Sequence[torch.device], pool: MemoryPool) -> None:
        self._devices, self._pool, self._exits, self._serving = devices, pool, ExitStack(), ExitStack()
        self._actions: list[Action] = []
        self._open: driver.Graph | None = None

    def __enter__(self) -> Recorder:
        with ExitStack() as exits:
            exits.enter_context(driver.lock)
            streams = list(map(driver.stream_of, self._devices))
            for stream in streams:
                exits.callback(torch.cuda.current_stream(stream.device).wait_stream, stream)
            exits.enter_context(_switched_to(streams))
            exits.enter_context(self._serving)
            for device in self._devices:
                with _workspaces.serving(device):
                    square = torch.zeros(16, 16, dtype=torch.float16, device=device)
                    torch.addmm(square[0], square @ square, square)  # a product with a bias has a workspace of its own
                self._serving.enter_context(self._pool.serving(device))
            exits.callback(self._abandon_graph)
            self.move_to(self._devices[0])
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        self._exits.close()

    def finish(self, results: Sequence[Tensor]) -> tuple[Recording, list[Tensor]]:
        """Also gives copies of these results, made before any other graph of the pool can overwrite them."""
        self._end_graph()
        self._serving.close()
        return Recording(self._actions, self._devices, self._pool), [result.clone() for result in results]

    def move_to(self, device: torch.device) -> None:
        """Call before work on a GPU. It continues the open graph, or begins one there."""
        if self._open is None or self._open.device != device:
            self._end_graph()
            self._open = driver.Graph(device)
            self._open.begin()

    def copy(self, tensor: Tensor, make_copy: Callable[[], Tensor]) -> Tensor:
        """Records a copy to another GPU."""
        self._end_graph()
        target = make_copy()
        self._actions.append(functools.partial(target.copy_, tensor))
        self.move_to(target.device)
        return target

    def eagerly(self, compute: Callable[[], Sequence[Tensor]]) -> tuple[Tensor, ...]:
        """Records a call that cannot be captured. Its results must always have the same shapes."""
        self._end_graph()
        results = tuple(result.clone() for result in compute())
        self._actions.append(lambda: [kept.copy_(new) for kept, new in zip(results, compute())])
        self.move_to(results[0].device)
        return results

    def _end_graph(self) -> None:
        if graph := self._open:
            graph.end()
            self._open = None
            graph.replay()
            self._actions.append(graph.replay)

    def _abandon_graph(self) -> None:
        if self._open:
            with suppress(RuntimeError):  # the failure that led here says more
                self._open.end()


@contextmanager
def _switched_to(streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
    """Each stream is current on its GPU, and follows the one that was."""
    callers = [torch.cuda.current_stream(stream.device) for stream in streams]
    try:
        for stream, caller in zip(streams, callers):
            stream.wait_stream(caller)
            _set_stream(stream)
        yield
    finally:
        for caller in callers:
            _set_stream(caller)


def _set_stream(stream: torch.cuda.Stream) -> None:
    """Without changing the current device."""
    with torch.cuda.device(stream.device):
        torch.cuda.set_stream(stream)


def _between_captures(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with driver.lock:
        return function(*args, **kwargs)
