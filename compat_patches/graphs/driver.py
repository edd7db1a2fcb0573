"""Streams and graphs, straight from CUDA's driver.

torch's own would disturb other threads. `torch.cuda.Stream()` hands out 32 shared streams in turn, so their work could
land in our capture, and `torch.cuda.CUDAGraph` takes over the default random generator, so their draws would raise.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import weakref
from ctypes import byref, c_void_p

import torch

_NON_BLOCKING = 1  # the stream does not synchronise with the default stream
_RELAXED = 2  # the capture forbids nothing in other threads

# Held through a capture, and while a replay is queued. Both use the one stream that we have on each GPU.
lock = threading.RLock()
_orphans: list[c_void_p] = []  # executable graphs that died while the lock was held


class Graph:
    """The work that is launched on our stream between `begin` and `end`."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream, self._executable = device, c_void_p(stream_of(device).cuda_stream), c_void_p()

    def begin(self) -> None:
        _destroy_orphans()
        self._call("cuStreamBeginCapture_v2", self._stream, _RELAXED)

    def end(self) -> None:
        """Raises if anything spoilt the capture. The stream is usable again either way."""
        graph = c_void_p()
        self._call("cuStreamEndCapture", self._stream, byref(graph))
        try:
            self._call("cuGraphInstantiateWithFlags", byref(self._executable), graph, ctypes.c_ulonglong(0))
        finally:
            self._call("cuGraphDestroy", graph)
        weakref.finalize(self, _destroy, self._executable).atexit = False

    def replay(self) -> None:
        self._call("cuGraphLaunch", self._executable, self._stream)

    def _call(self, name: str, *arguments: object) -> None:
        with torch.cuda.device(self.device):
            _call(name, *arguments)


def stream_of(device: torch.device) -> torch.cuda.Stream:
    """Our stream on this GPU, which nobody else is ever given."""
    with lock:
        return _new_stream(device)


@functools.cache
def _new_stream(device: torch.device) -> torch.cuda.Stream:
    handle = c_void_p()
    with torch.cuda.device(device):
        torch.cuda.current_stream().synchronize()  # binds this GPU's context to the thread
        _call("cuStreamCreate", byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, device)


def _destroy(executable: c_void_p) -> None:
    """The collector may call this in any thread, and in the middle of a capture."""
    _orphans.append(executable)
    if lock.acquire(blocking=False):
        try:
            if not torch.cuda.is_current_stream_capturing():
                _destroy_orphans()
        finally:
            lock.release()


def _destroy_orphans() -> None:
    while _orphans:
        _driver().cuGraphExecDestroy(_orphans.pop())


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(code, byref(text))
        message = f"{name} failed with CUDA error {code}: {(text.value or b'').decode()}"
        raise torch.cuda.OutOfMemoryError(message) if code == 2 else RuntimeError(message)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
