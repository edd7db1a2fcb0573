"""`compat-patches explain`: from an error or an id to the patch, its cause and its state here."""

from __future__ import annotations

import sys

from ..engine.declarations import declared_patches
from ..engine.registry import registry
from ..engine.versions import Range, ranges
from ..record import APPLIED, WAITING, Patch, Status
from .terminal import CommandError, wrapped
from .tracebacks import Evidence, find_matches

LIMIT_MB = 10


def read_standard_input() -> str:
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
    """Returns 1 if no patch matches."""
    if not text.strip():
        raise CommandError("explain needs an error message or a patch id, as an argument or on standard input")
    patches = {patch.id: patch for patch, _ in declared_patches()}
    matches = find_matches(text, patches.values())
    evidence = max((match.evidence for match in matches.values()), default=Evidence.CONTRARY)
    if evidence == Evidence.CONTRARY:
        print("No patch matches this error.")
        if matches:
            print(wrapped("The message is a known one, but this traceback does not lead through the code that we fix."))
        return 1

    statuses = {status.id: status for status in registry.status()}
    usable = {patch_id for patch_id in matches if statuses[patch_id].state in (APPLIED, WAITING)}
    best = [patch_id for patch_id, match in matches.items() if match.evidence == evidence]
    if evidence == Evidence.TRACEBACK:
        heading = "The message and its traceback match"
        best.sort(key=lambda patch_id: (matches[patch_id], patch_id in usable), reverse=True)
    else:
        heading = "Other faults may give the same message, so paste the whole traceback to be sure. The message matches"
        best.sort(key=lambda patch_id: (patch_id in usable, matches[patch_id]), reverse=True)
    print(wrapped(f"{heading} {'this patch' if len(best) == 1 else 'these patches, the likeliest first'}."))
    for patch_id in best:
        print(f"\n{_describe(patches[patch_id], statuses[patch_id])}")
    if usable.intersection(best):
        print("\n" + wrapped("To turn the patches on, add `import compat_patches` to the script."))
    return 0


def affected_releases(affected: Range) -> str:
    if affected.package is None:
        return "any release whose structure matches"
    words = f"{affected.package} from {affected.since}" if affected.since else f"{affected.package} from the start"
    if affected.fixed_in:
        return f"{words}, until {affected.fixed_in}"
    return f"{words}, tested up to {affected.tested}" if affected.tested else words


def _describe(patch: Patch, status: Status) -> str:
    facts = {
        "Symptom": patch.symptom,
        "Cause": patch.cause,
        "Upstream": patch.upstream,
        "Affects": affected_releases(ranges()[patch.id]),
        "Here": f"{status.state} ({status.reason})",
    }
    if patch.probe and status.state in (APPLIED, WAITING):
        facts["Check"] = f"compat-patches verify {patch.id}"
    return "\n".join([patch.id, *(wrapped(f"{name}: {fact}", 2) for name, fact in facts.items())])
