"""The patch catalogue and the compatibility table, from the declarations and the recorded results."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence

from packaging.version import Version

from compat_patches.cli.explain import affected_releases
from compat_patches.engine.declarations import built_in_patches
from compat_patches.engine.versions import PACKAGES, ranges
from compat_patches.probing.check import CANNOT_CHECK, FIXED, NOT_AFFECTED, STILL_BROKEN, Result
from compat_patches.probing.run import GPU, STAND_IN
from compat_patches.record import Patch

from .results import Row

_GENERATED = "<!-- Written by `python -m version_matrix --pages`. -->"
_WORDS = {FIXED: "fixed", NOT_AFFECTED: "absent", STILL_BROKEN: "**broken**"}
_MARKS = {GPU: " (G)", STAND_IN: " (S)"}
_NOT_RUN = "-"

_CATALOGUE = """\
# Patches

`compat-patches explain` finds the patch for an error, and `compat-patches verify ID` shows it at work on your machine.
[Compatibility](compatibility.md) has the results for each stack. A release newer than the newest tested still gets a
patch if the code has the expected structure."""

_LEGEND = """\
# Compatibility

Each patch has a probe: a tiny reproduction of its fault. Every cell below comes from running that probe with the patch
off and then on, as `compat-patches verify` does. The files in `version_matrix/results/` give each cell's reason.

| Cell | Meaning |
|---|---|
| fixed | The fault shows with the patch off, and not with it on. |
| absent | The fault does not show, even with the patch off. |
| **broken** | The fault shows with the patch on. |
| - | Not run: the stack lacks the library, the probe needs a GPU, or it cannot run on that release. |
| (G) | Run on a GPU. |
| (S) | Run with stand-ins for the GPUs or for a compiled extension. |
| no mark | Run on the CPU, with nothing stood in. |

The stand-in GPUs keep tensors in host memory, and put a stub driver under Triton's real compiler and launcher. They
show which device a call goes to, and say nothing about what a kernel computes. No cell comes from two physical GPUs."""

_RUNNING = """\
## Measuring it again

In a checkout, after `pip install -e .`:

| Command | What it does |
|---|---|
| `python -m version_matrix` | Builds each stack with uv, runs the probes, and rewrites the results and this page. |
| `python -m version_matrix STACK --patches 'autoawq.*'` | The same for some stacks or patches. Other results stay. |
| `python -m version_matrix newest` | Installs the newest releases afresh. A weekly workflow runs this. |
| `python -m version_matrix --here NAME ABOUT` | Records the current interpreter and its GPUs as a stack. |
| `python -m version_matrix --pages` | Only rewrites this page and the [catalogue](patches.md). |

A run fails if a fault shows outside its patch's range, if a patch goes on where its fault does not show, or if a patch
does not cure its fault. The ranges are in `version_matrix/ranges/` and the pins in `version_matrix/stacks/`.
A stack takes up to 6 GB of disk, in the checkout or in the folder `$VENVS`. Set `MIXTRAL_OFFLOADING` to a checkout of
[mixtral-offloading](https://github.com/dvmazur/mixtral-offloading) to probe it too."""


def render(rows: dict[str, Row]) -> dict[str, str]:
    """Each page's file name and text."""
    patches = [patch for patch, _ in built_in_patches()]
    sections = {"patches.md": _catalogue(patches), "compatibility.md": _compatibility(patches, rows)}
    return {file: "\n\n".join([_GENERATED, *parts]) + "\n" for file, parts in sections.items()}


def _catalogue(patches: list[Patch]) -> list[str]:
    parts = [_CATALOGUE]
    for library, group in itertools.groupby(patches, lambda patch: patch.id.partition(".")[0]):
        parts += [f"## {library}", *map(_entry, group)]
    return parts


def _entry(patch: Patch) -> str:
    is_message = re.match(r"[\w.]*(Error|Exception|Warning):", patch.symptom) and "`" not in patch.symptom
    facts = {
        "Symptom": f"`{patch.symptom}`" if is_message else patch.symptom,
        "Cause": patch.cause,
        "Affects": affected_releases(ranges()[patch.id]),
        "Upstream": f"<{patch.upstream}>",
    }
    return "\n".join([f"### {patch.id}", "", *(f"- **{name}:** {fact}" for name, fact in facts.items())])


def _compatibility(patches: list[Patch], rows: dict[str, Row]) -> list[str]:
    rows = dict(sorted(rows.items(), key=lambda item: _oldest_first(*item)))
    cells = [
        [
            f"[{patch.id}](patches.md#{patch.id.replace('.', '')})",
            *(_cell(r.patches.get(patch.id)) for r in rows.values()),
        ]
        for patch in patches
    ]
    releases = [
        [name, row.python, *(row.packages.get(package) or _NOT_RUN for package in PACKAGES), ", ".join(row.gpus[:1])]
        for name, row in rows.items()
    ]
    return [
        _LEGEND,
        "## Results",
        _table(["Patch", *rows], cells),
        "## Stacks",
        _table(["Stack", "Python", *PACKAGES, "GPU"], releases),
        "\n".join(f"- **{name}:** {row.about}" for name, row in rows.items()),
        _RUNNING,
    ]


def _oldest_first(name: str, row: Row) -> tuple[bool, list[Version], str]:
    return bool(row.gpus), [Version(row.packages[package] or "0") for package in ("transformers", "triton")], name


def _cell(result: Result | None) -> str:
    if result is None or result.outcome == CANNOT_CHECK:
        return _NOT_RUN
    return _WORDS[result.outcome] + _MARKS.get(result.ran_on or "", "")


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])
