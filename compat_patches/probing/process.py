"""Calls a function in a fresh process, which may crash or hang."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TypeVar

TIME_LIMIT_S = 180

_T = TypeVar("_T")
_reaping = threading.Lock()  # starting a process also collects the exit codes of the others


class Crashed(Exception):
    pass


class Hung(Exception):
    pass


class NotStarted(Exception):
    pass


def in_fresh_process(function: Callable[[], _T], variables: Mapping[str, str], limit_s: float = TIME_LIMIT_S) -> _T:
    """The function and its result must survive pickling. `variables` are added to our environment."""
    if sys.platform == "linux":
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([f"{__package__}.server"])
    else:
        context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        output = Path(folder, "output")
        output.touch()
        arguments = (function, {**os.environ, **variables}, output, sender)
        process = context.Process(target=_in_child, args=arguments, name=__name__)
        try:
            with _reaping, sender:
                process.start()
        except (EOFError, OSError) as error:
            raise NotStarted("no process could be started, or importing the libraries crashes or hangs") from error
        try:
            if not receiver.poll(limit_s):
                raise Hung(f"did not end within {limit_s:g} s")
            result: _T = receiver.recv()
            wait([process.sentinel], 5)  # lets it clean up after its libraries
            return result
        except EOFError:
            with _reaping:
                process.join(5)
            last_words = output.read_text(errors="replace").strip().rpartition("\n")[2]
            raise Crashed(f"crashed with exit code {process.exitcode}. {last_words}".strip()) from None
        finally:
            with _reaping:
                process.kill()
                process.join()


@atexit.register
def _kill_the_rest() -> None:
    """After Ctrl-C. The lock is kept, so that no thread starts another."""
    _reaping.acquire()
    for process in multiprocessing.active_children():
        if process.name == __name__:
            process.kill()


def set_up_process(output: str | Path) -> None:
    """Quiet, offline, and on one core, since these processes run side by side."""
    with open(output, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", OMP_NUM_THREADS="1")
    os.environ.pop("TRITON_INTERPRET", None)  # the interpreter hides the faults of a launch


def _in_child(function: Callable[[], object], environment: dict[str, str], output: Path, sender: Connection) -> None:
    os.environ.clear()
    os.environ.update(environment)
    set_up_process(output)
    tempfile.tempdir = str(output.parent)  # the parent removes it, also after a crash
    sender.send(function())
