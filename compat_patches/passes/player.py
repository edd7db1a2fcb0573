"""Replays a recording beside the caller's own work on the GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from .graphs import Action, set_stream

# One for each GPU, so replays never overlap. All graphs there share cuBLAS's workspace.
_replay_stream = functools.cache(torch.cuda.Stream)


class Player:
    """Between `start` and `join`, the caller can read a result of its own without waiting for the replay."""

    def __init__(self, actions: Sequence[Action], devices: Sequence[torch.device]) -> None:
        self._actions, self._streams = actions, [_replay_stream(device) for device in devices]

    def start(self) -> None:
        """The replay follows what the caller has launched so far."""
        callers = [torch.cuda.current_stream(stream.device) for stream in self._streams]
        try:
            for stream, caller in zip(self._streams, callers):
                stream.wait_stream(caller)
                set_stream(stream)
            for action in self._actions:
                action()
        finally:
            for caller in callers:
                set_stream(caller)

    def join(self) -> None:
        """What the caller launches from now on follows the replay. The host does not wait."""
        for stream in self._streams:
            torch.cuda.current_stream(stream.device).wait_stream(stream)
