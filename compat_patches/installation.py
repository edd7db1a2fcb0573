"""One patch in this process: the decision (toggle, version range, structure), and all of its changes or none."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from .messages import log, warn_once
from .record import APPLIED, DISABLED, FAILED, NOT_NEEDED, UNRECOGNISED, WAITING, Declined, Patch, Status
from .settings import Settings

if TYPE_CHECKING:
    from .editor import Edit
    from .versions import Verdict


class _Outcome(NamedTuple):
    state: str
    reason: str = ""
    remark: Callable[[], str] | None = None


class Installation:
    def __init__(self, patch: Patch, package: str, settings: Settings) -> None:
        """`package` is where the patch was declared, and so where its fixes are."""
        self.patch, self._package, self._settings = patch, package, settings
        self.edits: list[Edit] = []
        self._outcomes: dict[str, _Outcome] = {}
        self._failure: str | None = None
        self._logged: str | None = None

    def install(self, module: ModuleType, fix: str, announce: Callable[[ModuleType], None]) -> None:
        if self._failure:
            return
        try:
            if self._verdict().state is None:
                self._run(module, fix, announce)
        except Exception as error:
            self.revert()
            self._failure = f"{type(error).__name__} while patching {module.__name__}: {error}"
            if self._settings.strict:
                raise
            warn_once(f"{self.patch.id} failed and was rolled back. {self._failure}")
        status = self.status(remarks=False)
        if status.state not in (WAITING, self._logged):
            self._logged = status.state
            log(f"{status.id}: {status.state} ({status.reason})")

    def revert(self) -> None:
        while self.edits:
            self.edits.pop().revert()

    def status(self, remarks: bool = True) -> Status:
        if self._failure:
            return Status(self.patch.id, FAILED, self._failure)
        state, reason = self._verdict()
        if state is not None:
            return Status(self.patch.id, state, reason)
        outcomes = list(self._outcomes.values())
        states = {outcome.state for outcome in outcomes}
        state = next((state for state in (APPLIED, UNRECOGNISED, NOT_NEEDED) if state in states), WAITING)
        details = [outcome.reason for outcome in outcomes if outcome.state in (state, UNRECOGNISED)]
        if state == WAITING:
            details = [f"applies when {next(iter(self.patch.fixes))} is imported"]
        elif remarks:
            details += [outcome.remark() for outcome in outcomes if outcome.remark]
        return Status(self.patch.id, state, "; ".join(dict.fromkeys(filter(None, [reason, *details]))))

    def _verdict(self) -> Verdict:
        from .versions import Verdict, installed_version, judge, ranges

        if self.patch.id in self._settings.disabled:
            return Verdict(DISABLED, "named in COMPAT_PATCHES_DISABLE")
        affected = ranges()[self.patch.id]
        if affected.package is None:
            return Verdict(None, "has no version, so it is recognised by its structure")
        return judge(affected, installed_version(affected.package), self.patch.id in self._settings.forced)

    def _run(self, module: ModuleType, fix: str, announce: Callable[[ModuleType], None]) -> None:
        from .editor import Editor

        file, function = fix.split(":")
        editor = Editor(self.patch.id, module, self._settings.kernels, announce)
        try:
            getattr(importlib.import_module(f".{file}", self._package), function)(module, editor)
        except Declined as declined:
            while editor.edits:
                editor.edits.pop().revert()
            self._outcomes[module.__name__] = _Outcome(declined.state, str(declined))
        else:
            self._outcomes[module.__name__] = _Outcome(APPLIED, remark=editor.remark)
        finally:
            self.edits += editor.edits
