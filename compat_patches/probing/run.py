"""Runs one probe once, with its patch off or on."""

from __future__ import annotations

import functools
import importlib
import sys
import traceback
from typing import NamedTuple

from .. import apply, status
from ..engine.patterns import matches
from ..record import CannotCheck, Patch
from .process import Crashed, Hung, NotStarted, in_fresh_process

PASSED = "passed"
FAULT = "fault"  # an assertion, or one of the patch's `errors`
ERROR = "error"  # any other exception, or a crash: outside the patch's range, that shows nothing
HUNG = "hung"
DECLINED = "declined"

GPU, STAND_IN, CPU = "GPU", "stand-in", "CPU"

_stand_ins: list[str] = []


class Run(NamedTuple):
    ending: str
    detail: str = ""
    ran_on: str | None = None
    stand_ins: tuple[str, ...] = ()
    state: str | None = None  # the patch's, once the probe has imported what it needs
    traceback: str = ""


def note_stand_in(what: str) -> None:
    """A probe calls this for each thing that it uses in place of the real one, so that its result says so."""
    _stand_ins.append(what)


def run_probe(patch: Patch, package: str, patched: bool, limit_s: float) -> Run:
    """The user's COMPAT_PATCHES and COMPAT_PATCHES_DISABLE do not count: every other patch is on."""
    variables = {"COMPAT_PATCHES": "1", "COMPAT_PATCHES_DISABLE": "" if patched else patch.id}
    try:
        return in_fresh_process(functools.partial(_probe, patch, package), variables, limit_s)
    except NotStarted as reason:
        return Run(DECLINED, str(reason))
    except (Crashed, Hung) as fate:
        return Run(HUNG if isinstance(fate, Hung) else ERROR, f"the probe {fate}")


def _probe(patch: Patch, package: str) -> Run:
    try:
        apply()
        file, _, function = patch.probe.partition(":")
        getattr(importlib.import_module(f".{file}", package), function)()
        run = Run(PASSED)
    except CannotCheck as reason:
        run = Run(DECLINED, str(reason))
    except Exception as error:
        run = _failure(patch, error)
    state = next((found.state for found in status() if found.id == patch.id), None)
    return run._replace(ran_on=_ran_on(), stand_ins=tuple(dict.fromkeys(_stand_ins)), state=state)


def _failure(patch: Patch, error: Exception) -> Run:
    text = traceback.format_exc()
    signs = (*patch.errors, *patch.places)
    known = isinstance(error, AssertionError) or any(matches(text, f"*{sign}*") for sign in signs)
    if not known and isinstance(error, ModuleNotFoundError) and error.name == "torch":
        return Run(DECLINED, "torch is not installed")
    if not known and "out of memory" in str(error):
        return Run(DECLINED, "the GPU is out of memory")
    if not known and "not implemented for 'Half'" in str(error):
        return Run(DECLINED, "needs a GPU, or a torch with float16 on the CPU")
    message = str(error).strip().partition("\n")[0] or traceback.extract_tb(error.__traceback__)[-1].line
    return Run(FAULT if known else ERROR, f"{type(error).__name__}: {message}", traceback=text)


def _ran_on() -> str:
    if _stand_ins:
        return STAND_IN
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    used = cuda and cuda.is_initialized() and any(map(cuda.max_memory_allocated, range(cuda.device_count())))
    return GPU if used else CPU
