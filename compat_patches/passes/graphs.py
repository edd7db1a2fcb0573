"""Records a function's GPU work as CUDA graphs, and replays it.

A graph belongs to one GPU and cannot wait for the host. So a recording is a list of actions: graphs, and between them
what must run eagerly, such as a copy to another GPU. A model on one GPU usually gives a single graph.
"""

from __future__ import annotations

import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

Action = Callable[[], object]

beginning = threading.RLock()  # held while a capture begins, when no other thread may draw random numbers


class Recorder:
    """Use it as a context, in one thread at a time. The work is also done once, so its results are real afterwards."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.actions: list[Action] = []
        self._devices, self._exits = devices, ExitStack()
        self._pools: dict[torch.device, Any] = {}
        self._open: tuple[torch.cuda.CUDAGraph, torch.device] | None = None

    @staticmethod
    def supports(device: torch.device) -> bool:
        return device.type == "cuda"

    def __enter__(self) -> Recorder:
        with ExitStack() as exits:
            if gc.isenabled():  # a collection could destroy another graph, which CUDA forbids during a capture
                gc.disable()
                exits.callback(gc.enable)
            for device in self._devices:
                exits.enter_context(_capture_site(device).entered())
                self._pools[device] = torch.cuda.graph_pool_handle()
            self.move_to(self._devices[0])
            self._exits = exits.pop_all()
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        with self._exits:
            if failure is None:
                self._end_graph()
            elif self._open:
                with suppress(RuntimeError):  # the failure itself says more
                    self._end_graph(keep=False)

    def move_to(self, device: torch.device) -> None:
        """Call before work on a GPU. It continues the open graph, or begins one there."""
        if self._open is None or self._open[1] != device:
            self._end_graph()
            self._open = _begin(device, self._pools[device]), device

    def copy(self, tensor: Tensor, make_copy: Callable[[], Tensor]) -> Tensor:
        """Records a copy to another GPU."""
        self._end_graph()
        target = make_copy()
        self.actions.append(functools.partial(target.copy_, tensor))
        self.move_to(target.device)
        return target

    def eagerly(self, compute: Callable[[], Sequence[Tensor]]) -> tuple[Tensor, ...]:
        """Records a call that cannot be captured. Its results must always have the same shapes."""
        self._end_graph()
        results = tuple(result.clone() for result in compute())
        self.actions.append(lambda: [kept.copy_(new) for kept, new in zip(results, compute())])
        self.move_to(results[0].device)
        return results

    def _end_graph(self, keep: bool = True) -> None:
        if self._open:
            (graph, device), self._open = self._open, None
            _end(graph, device, self._pools[device])
            if keep:
                graph.replay()
                self.actions.append(graph.replay)


def _begin(device: torch.device, pool: Any) -> torch.cuda.CUDAGraph:
    """A capture locks the state of torch's random generator, and so would break another thread's sampling.

    Nothing that we capture draws random numbers. So the capture gets a copy of that state, which the generator holds
    only while the capture begins.
    """
    graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[device.index]
    with beginning, torch.cuda.device(device):
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            graph.capture_begin(pool, capture_error_mode="relaxed")
        finally:
            generator.graphsafe_set_state(state)
    return graph


def _end(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    try:
        with torch.cuda.device(device), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as between two copies
            graph.capture_end()
    except RuntimeError:
        # After a failed capture torch goes on allocating for it, and then refuses `empty_cache`.
        stop = (
            getattr(torch._C, "_cuda_endAllocateToPool", None) or vars(torch._C)["_cuda_endAllocateCurrentStreamToPool"]
        )
        with suppress(RuntimeError):
            stop(device.index, pool)
        raise


class _CaptureSite:
    """A GPU's stream for captures, and the memory pool of cuBLAS's workspace for that stream.

    torch allocates the workspace at a stream's first product and shares it among all graphs captured there. It may
    free it at any time, as torch.compile does. In a pool that lasts and serves nothing else, it stays safe to use.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._pool_owners: list[torch.cuda.CUDAGraph] = []  # a pool lives as long as a graph that uses it

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer, square = torch.cuda.current_stream(self._device), torch.zeros(16, 16, device=self._device).half()
        _products(square)  # cuBLAS cannot start up during a capture
        self._stream.wait_stream(outer)
        set_stream(self._stream)
        try:
            del self._pool_owners[1:]
            graph = _begin(self._device, self._pool)
            try:
                _products(square)
            finally:
                _end(graph, self._device, self._pool)
            self._pool_owners.append(graph)
            yield
        finally:
            set_stream(outer)
            outer.wait_stream(self._stream)


_capture_site = functools.cache(_CaptureSite)


def _products(square: Tensor) -> None:
    """One with a bias too, which takes a workspace of its own."""
    torch.addmm(square[0], square @ square, square)


def set_stream(stream: torch.cuda.Stream) -> None:
    """Without changing the current device."""
    with torch.cuda.device(stream.device):
        torch.cuda.set_stream(stream)
