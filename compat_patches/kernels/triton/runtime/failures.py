"""What has gone wrong with Triton on each device, and the warnings about it.

Triton may be installed and still unable to build a kernel: there is no C compiler, or it does not know the GPU. Or it
builds one that gives wrong results.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ....engine.messages import warn_once
from ....engine.settings import active
from ...interface import Unavailable


class Failure(NamedTuple):
    kernel: str  # empty if no kernel at all could be built
    cause: str
    was_built: bool = False  # and then did not pass its self-check

    def __str__(self) -> str:
        if self.was_built:
            return f"{self.kernel} failed its self-check on this GPU ({self.cause})"
        return f"Triton cannot build or load {self.kernel or 'its kernels'} here ({self.cause})"


class Unchecked(Unavailable):
    """A kernel is first needed during a CUDA graph's capture, when it cannot be checked. It may serve later calls."""


recorded: defaultdict[torch.device, list[Failure]] = defaultdict(list)


def record(device: torch.device, failures: Sequence[Failure]) -> None:
    """Warns once for all of these. After one kernel has failed to build, the others fail alike, which is no news."""
    is_news = failures[0].was_built or all(each.was_built for known in recorded.values() for each in known)
    recorded[device] += [failure for failure in dict.fromkeys(failures) if failure not in recorded[device]]
    if not is_news:
        return
    first, others = failures[0], len(failures) - 1
    text = f"{first}, and so did {others} more" if others and first.was_built else str(first)
    if not first.kernel:
        warn_once(f"{text}. Packed layers run on plain torch, which is slower.")
    else:
        request = " Please report this with the output of `compat-patches verify --kernels`." * first.was_built
        warn_once(f"{text}. Slower code takes its place.{request}")


@contextmanager
def building(device: torch.device, kernel: str = "") -> Iterator[None]:
    """Turns whatever Triton raises into a warning and `Unavailable`, so that the next best can take over."""
    try:
        yield
    except Unavailable:
        raise
    except Exception as error:
        failure = Failure(kernel, cause_unless_fatal(error))
        record(device, [failure])
        raise Unavailable(str(failure)) from error


def cause_unless_fatal(error: BaseException) -> str:
    """The line of substance in a compiler's long message. Raises the error if no fallback should hide it."""
    if active.strict or isinstance(error, torch.cuda.OutOfMemoryError):
        raise error
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).strip().splitlines()]
    line = next((line for line in lines if line.startswith("ptxas fatal")), lines[0] if lines else "")
    if command := getattr(error, "cmd", None):  # the message would quote all of it
        line = f"{command[0]} failed"
    return f"{type(error).__name__}: {line}"
