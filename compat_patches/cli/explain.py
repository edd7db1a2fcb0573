"""`compat-patches explain`: from an error or an id to the patch, its cause and its state here."""

from __future__ import annotations

import sys

from ..engine.declarations import declared_patches
from ..engine.registry import registry
from ..engine.versions import Range, ranges
from ..record import APPLIED, WAITING, Patch, Status
from .enable import pth_file
from .logs import failures_in, has_exception, plain
from .terminal import CommandError, wrapped
from .tracebacks import Evidence, Match, find_matches, holds, passes_through_patches

LIMIT_MB = 10
_IMPORT = "import compat_patches"
_HEADINGS = {
    Evidence.MESSAGE: "Other faults may give the same message, so paste the whole traceback to be sure. "
    "The message matches",
    Evidence.PLACE: "The message is not a known one, so a cure is likely but not certain. The traceback matches",
    Evidence.TRACEBACK: "The message and its traceback match",
}


def read_standard_input() -> str:
    if sys.stdin is None:
        raise CommandError("standard input is closed; give explain the message as an argument")
    if sys.stdin.isatty():
        print("Paste the traceback, then press Ctrl-D.", file=sys.stderr)
    data = sys.stdin.buffer.read(LIMIT_MB * 10**6 + 1)
    if len(data) > LIMIT_MB * 10**6:
        raise CommandError(f"explain reads at most {LIMIT_MB} MB; try: tail -n 1000 LOG | compat-patches explain")
    return data.decode("utf-8-sig", errors="replace")


def explain_ids(ids: list[str]) -> int:
    statuses = {status.id: status for status in registry.status()}
    print("\n\n".join(_describe(patch, statuses[patch.id]) for patch, _ in declared_patches() if patch.id in ids))
    return 0


def explain_error(text: str) -> int:
    """Returns 1 if no patch matches the error that the text ends in."""
    if not text.strip():
        raise CommandError("explain needs an error message or a patch id, as an argument or on standard input")
    declared = declared_patches()
    failures = list(dict.fromkeys(reversed(failures_in(text))))  # the last one is what ended the script
    found = {failure: find_matches(failure, declared) for failure in failures}
    for failure, matches in found.items():
        if _best_evidence(matches) != Evidence.CONTRARY:
            if failure != failures[0]:
                print(wrapped("No patch matches the last error of this log. What follows is about an earlier one."))
            _print_matches(matches, was_patched=passes_through_patches(failure, declared) or _IMPORT in text)
            return int(failure != failures[0])
    warned = [patch.id for patch, _ in declared if any(holds(plain(text), words) for words in patch.warnings)]
    if warned and not has_exception(text):
        print(wrapped("This is a warning, and stops nothing. It no longer matters with this patch.") + "\n")
        return explain_ids(warned)
    print("No patch matches this error.")
    if passes_through_patches(failures[0], declared):
        print(wrapped("The patches were on in this run, so no import is missing."))
    elif found[failures[0]]:
        print(wrapped("The message is a known one, but this traceback does not lead through the code that we fix."))
    return 1


def _best_evidence(matches: dict[str, Match]) -> Evidence:
    return max((match.evidence for match in matches.values()), default=Evidence.CONTRARY)


def _print_matches(matches: dict[str, Match], was_patched: bool) -> None:
    patches, evidence = {patch.id: patch for patch, _ in declared_patches()}, _best_evidence(matches)
    statuses = {status.id: status for status in registry.status()}
    best = [patch_id for patch_id, match in matches.items() if match.evidence == evidence]
    usable = {patch_id for patch_id in best if statuses[patch_id].state in (APPLIED, WAITING)}
    if evidence == Evidence.MESSAGE:
        best.sort(key=lambda patch_id: (patch_id in usable, matches[patch_id][:-1]), reverse=True)
    else:
        best.sort(
            key=lambda patch_id: (matches[patch_id][:-1], not matches[patch_id].caveat, patch_id in usable),
            reverse=True,
        )
    which = "this patch" if len(best) == 1 else "these patches, the likeliest first"
    print(wrapped(f"{_HEADINGS[evidence]} {which}."))
    for patch_id in best:
        print(f"\n{_describe(patches[patch_id], statuses[patch_id], matches[patch_id].caveat)}")
    print("\n" + wrapped(_advice(bool(usable), was_patched)))


def _advice(is_usable: bool, was_patched: bool) -> str:
    if not is_usable:
        return "No such patch would go on in this environment, for the reason beside `Here`, so expect no cure in it."
    if was_patched or pth_file().exists():
        return (
            "The patches were on in this run. Unless COMPAT_PATCHES_DISABLE named this one, or the library was "
            "imported first, the error has a cause that we do not fix."
        )
    return f"Unless the script has it already, put `{_IMPORT}` before its other imports."


def affected_releases(affected: Range) -> str:
    if affected.package is None:
        return "any release whose structure matches"
    words = f"{affected.package} from {affected.since}" if affected.since else f"{affected.package} from the start"
    if affected.fixed_in:
        return f"{words}, until {affected.fixed_in}"
    return f"{words}, tested up to {affected.tested}" if affected.tested else words


def _describe(patch: Patch, status: Status, caveat: str = "") -> str:
    facts = {
        "Symptom": patch.symptom,
        "Cause": patch.cause,
        **({"Limit": caveat} if caveat else {}),
        "Upstream": patch.upstream,
        "Affects": affected_releases(ranges()[patch.id]),
        "Here": f"{status.state} ({status.reason})",
    }
    if patch.probe and status.state in (APPLIED, WAITING):
        facts["Check"] = f"compat-patches verify {patch.id}"
    return "\n".join([patch.id, *(wrapped(f"{name}: {fact}", 2) for name, fact in facts.items())])
