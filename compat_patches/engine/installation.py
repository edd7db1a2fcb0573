"""One patch in this process: the decision (toggle, version range, structure), and all of its changes or none."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType

from ..record import (
    APPLIED,
    DISABLED,
    FAILED,
    NOT_INSTALLED,
    NOT_NEEDED,
    UNRECOGNISED,
    WAITING,
    Declined,
    Patch,
    Status,
)
from .messages import log, warn_once
from .patterns import matches
from .settings import Settings
from .tuples import NamedTuple

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from contextlib import ExitStack

    from ..editor import Edit, Function
    from .versions import Verdict


class _Outcome(NamedTuple):
    state: str
    reason: str
    remark: Callable[[], str] | None


class Installation:
    def __init__(self, patch: Patch, package: str, settings: Settings) -> None:
        """`package` is where the patch was declared, and so where its fixes are."""
        self.patch, self._package, self._settings = patch, package, settings
        self.edits: list[Edit] = []
        self._outcomes: dict[str, _Outcome] = {}
        self.error: Exception | None = None
        self._failure = ""
        self._logged: str | None = None

    def install(self, module: ModuleType, fix: str, announce: Callable[[ModuleType], None]) -> None:
        """Sets `error` if the fix fails. The caller rolls back, because other patches may have wrapped our wrappers."""
        try:
            if self._verdict().state is None:
                self._run(module, fix, announce)
        except Exception as error:
            self._fail(module, error)
        status = self.status(remarks=False)
        if status.state not in (WAITING, self._logged):
            self._logged = status.state
            log(f"{status.id}: {status.state} ({status.reason})")

    def surround(self, module: ModuleType, contexts: ExitStack) -> None:
        """Enters the patch's `during_import`, for a module that is about to execute."""
        try:
            if self._verdict().state is None:
                contexts.enter_context(self._resolve(self.patch.during_import)(module))
        except Exception as error:
            self._fail(module, error)

    def revert(self) -> None:
        while self.edits:
            self.edits.pop().revert()

    def status(self, remarks: bool = True) -> Status:
        from .versions import is_absent

        if self._failure:
            return Status(self.patch.id, FAILED, self._failure)
        try:
            state, reason = self._verdict()
            # The range may be another library's, as for a fault of transformers in loading bitsandbytes' models.
            if state in (None, NOT_NEEDED) and is_absent(library := self.patch.id.partition(".")[0]):
                state, reason = NOT_INSTALLED, f"{library} is not installed"
        except Exception as error:
            state, reason = FAILED, f"{type(error).__name__} while reading its version range: {error}"
        if state is not None:
            return Status(self.patch.id, state, reason)
        # A change that prepares another library for the patch does not make it applied.
        main_target = next(iter(self.patch.fixes))
        outcomes = [
            outcome
            for name, outcome in list(self._outcomes.items())
            if outcome.state == UNRECOGNISED or matches(name.partition(".")[0], main_target.partition(".")[0])
        ]
        states = {outcome.state for outcome in outcomes}
        state = next((state for state in (APPLIED, UNRECOGNISED, NOT_NEEDED) if state in states), WAITING)
        details = [outcome.reason for outcome in outcomes if outcome.state in (state, UNRECOGNISED)]
        if state == WAITING:
            details = [f"applies when {main_target} is imported"]
        elif remarks:
            details += self.remarks()
        return Status(self.patch.id, state, "; ".join(dict.fromkeys(filter(None, [reason, *details]))))

    def remarks(self) -> list[str]:
        return list(dict.fromkeys(_read(outcome.remark) for outcome in list(self._outcomes.values()) if outcome.remark))

    def _verdict(self) -> Verdict:
        from .versions import Verdict, verdict_for

        if self.patch.id in self._settings.disabled:
            return Verdict(DISABLED, "named in COMPAT_PATCHES_DISABLE")
        return verdict_for(self.patch.id, forced=self.patch.id in self._settings.forced)

    def _run(self, module: ModuleType, fix: str, announce: Callable[[ModuleType], None]) -> None:
        from ..editor import Editor

        editor = Editor(self.patch.id, fix, module, self._settings.kernels, announce)
        try:
            self._resolve(fix)(module, editor)
        except Declined as declined:
            while editor.edits:
                editor.edits.pop().revert()
            self._outcomes[module.__name__] = _Outcome(declined.state, str(declined), None)
        else:
            self._outcomes[module.__name__] = _Outcome(APPLIED, "", editor.remark)
        finally:
            self.edits += editor.edits

    def _resolve(self, reference: str) -> Function:
        file, name = reference.split(":")
        function: Function = getattr(importlib.import_module(f".{file}", self._package), name)
        return function

    def _fail(self, module: ModuleType, error: Exception) -> None:
        self.error, self._failure = error, f"{type(error).__name__} while patching {module.__name__}: {error}"
        if not self._settings.strict:
            warn_once(f"{self.patch.id} failed and was rolled back. {self._failure}")


def _read(remark: Callable[[], str]) -> str:
    """A remark may ask the GPU driver, and a broken driver is just when the report is wanted."""
    try:
        return remark()
    except Exception as error:
        return f"no details, because of {type(error).__name__}: {error}"
