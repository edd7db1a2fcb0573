"""Triton may be installed and still unable to build a kernel: there is no C compiler, or it does not know the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ....engine.messages import latest_note, note, warn_once
from ....engine.settings import active
from ...interface import Unavailable

TOPIC, GLUON_TOPIC = "triton-failure", "gluon-failure"


@contextmanager
def building() -> Iterator[None]:
    """Turns whatever Triton raises into a warning and `Unavailable`, so that the next back end can take over."""
    try:
        yield
    except Exception as error:
        if is_fatal(error):
            raise
        reason = f"Triton cannot build or load its kernels here ({_cause(error)})"
        if not latest_note(TOPIC):  # the other kernels will fail alike
            note(TOPIC, reason)
            warn_once(f"{reason}. Packed layers run on plain torch, which is slower.")
        raise Unavailable(reason) from error


def is_fatal(error: Exception) -> bool:
    return active.strict or isinstance(error, torch.cuda.OutOfMemoryError)


def report_gluon(error: Exception) -> None:
    """Only the pipelined kernels failed. A build of Triton from between two releases may have another Gluon."""
    if not latest_note(GLUON_TOPIC):
        note(GLUON_TOPIC, reason := f"Triton cannot build the kernels for prompts and batches ({_cause(error)})")
        warn_once(f"{reason}. Slower ones take their place.")


def _cause(error: BaseException) -> str:
    """The line of substance in a compiler's long message."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).strip().splitlines()]
    line = next((line for line in lines if line.startswith("ptxas fatal")), lines[0] if lines else "")
    if command := getattr(error, "cmd", None):  # the message would quote all of it
        line = f"{command[0]} failed"
    return f"{type(error).__name__}: {line}"
