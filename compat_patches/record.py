"""What a patch is, and what can become of it."""

from __future__ import annotations

from .engine.tuples import NamedTuple

APPLIED = "applied"
WAITING = "waiting"
NOT_INSTALLED = "not installed"
NOT_NEEDED = "not needed"
DISABLED = "disabled"
UNRECOGNISED = "unrecognised"
FAILED = "failed"


class Range(NamedTuple):
    """The releases from `since` up to, but not including, `fixed_in`. A checkout has no `package`."""

    package: str | None = None
    since: str | None = None
    fixed_in: str | None = None
    tested: str | None = None


class Patch(NamedTuple):
    """`fixes` maps a module's name, which may hold `*`, to a function `file:name` beside the declaration.

    Once such a module has been imported, the function is called with it and an `Editor`.

    `probe` names a function in the same way. It returns if upstream behaves, and raises if the fault shows.
    `errors` are the messages that the patch cures, or telling parts of them, with `*` for what varies.
    `clues` tell this fault's traceback from the library's others with the same message: it holds at least one.
    `places` are parts of a traceback that show code which the patch makes needless, whatever the message.
    `warnings` are messages that the patch makes moot, and that stop nothing.
    `caveats` pair one of the `errors` with a sentence on when the patch does not cure it.
    `during_import` names a context manager, which is given each of those modules and surrounds its execution.
    `releases` is for plugins. The ranges of our own patches are data, in `version_matrix/ranges`.
    """

    id: str
    symptom: str
    cause: str
    upstream: str
    fixes: dict[str, str]
    probe: str = ""
    errors: tuple[str, ...] = ()
    clues: tuple[str, ...] = ()
    during_import: str = ""
    releases: Range = Range()
    places: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    caveats: tuple[tuple[str, str], ...] = ()


class Status(NamedTuple):
    id: str
    state: str
    reason: str


class Declined(Exception):
    """A fix raises one of the subclasses, with the reason, to leave a module as it is."""

    state: str


class Unrecognised(Declined):
    """The module should hold the target, but its structure is not the known one."""

    state = UNRECOGNISED


class NotNeeded(Declined):
    """The module holds the target, and the fault is not there."""

    state = NOT_NEEDED


class Unrelated(Declined):
    """Only the module's name matched."""

    state = WAITING


class CannotCheck(Exception):
    """A probe raises this, with the reason, where the machine lacks what it needs."""
