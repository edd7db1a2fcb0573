"""Runs a patch's probe with the patch off and then on, and says what the two runs show."""

from __future__ import annotations

from typing import NamedTuple

from ..engine.versions import verdict_for
from ..record import APPLIED, NOT_INSTALLED, Patch
from .process import TIME_LIMIT_S
from .run import DECLINED, ERROR, HUNG, PASSED, Run, run_probe

FIXED = "reproduced, fixed"
NOT_AFFECTED = "not affected"
CANNOT_CHECK = "cannot check here"
STILL_BROKEN = "still broken"
OUTCOMES = (FIXED, NOT_AFFECTED, CANNOT_CHECK, STILL_BROKEN)


class Result(NamedTuple):
    id: str
    outcome: str
    reason: str
    ran_on: str | None = None  # GPU, stand-in or CPU
    stand_ins: tuple[str, ...] = ()
    state: str | None = None  # the patch's, in the run that had it on
    traceback: str = ""  # of what is still broken
    fault_traceback: str = ""  # of what was fixed, with the patch off


def check(patch: Patch, package: str, limit_s: float = TIME_LIMIT_S) -> Result:
    """A release outside the patch's range is probed too, in case the range is wrong."""
    verdict = verdict_for(patch.id)
    in_range = verdict.state is None
    if verdict.state == NOT_INSTALLED:
        return Result(patch.id, CANNOT_CHECK, verdict.reason)
    if not patch.probe:
        return Result(patch.id, CANNOT_CHECK, "the patch has no probe")

    off = run_probe(patch, package, False, limit_s)
    if off.ending in (DECLINED, HUNG):  # a hang shows nothing, since the machine may only be slow
        return Result(patch.id, CANNOT_CHECK, off.detail)
    if off.ending == PASSED and not in_range:
        return _result(patch, NOT_AFFECTED, verdict.reason, off._replace(state=None))

    on = run_probe(patch, package, True, limit_s)
    if on.ending == DECLINED:
        return Result(patch.id, CANNOT_CHECK, on.detail)
    if on.ending == PASSED and off.ending == PASSED:
        return _result(patch, NOT_AFFECTED, "the probe passes with the patch off", on)
    if on.ending == PASSED:
        return _result(patch, FIXED, f"with the patch off: {off.detail}", on)._replace(fault_traceback=off.traceback)
    if on.ending == ERROR and not in_range and on.state != APPLIED:
        return Result(patch.id, CANNOT_CHECK, f"{verdict.reason}, and the probe does not run on it: {on.detail}")
    circumstance = "with the patch on" if on.state in (APPLIED, None) else f"the patch's state is `{on.state}`"
    return _result(patch, STILL_BROKEN, f"{circumstance}: {on.detail}", on)


def _result(patch: Patch, outcome: str, reason: str, run: Run) -> Result:
    return Result(patch.id, outcome, reason, run.ran_on, run.stand_ins, run.state, run.traceback)
