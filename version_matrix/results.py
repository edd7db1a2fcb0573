"""What the probes showed on each stack, one file a stack, and whether the declared ranges agree with it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from compat_patches.engine.versions import judge, ranges
from compat_patches.probing.check import FIXED, NOT_AFFECTED, STILL_BROKEN, Result
from compat_patches.record import APPLIED, Range

FOLDER = Path(__file__).with_name("results")
_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w:/])/(?:[\w.+-]+/)+")


class Row(NamedTuple):
    about: str
    python: str
    packages: dict[str, str | None]
    gpus: list[str]
    patches: dict[str, Result]


def from_verify(report: dict[str, Any], about: str) -> Row:
    """Keeps nothing that names this machine's folders."""
    tracebacks = {"traceback": "", "fault_traceback": ""}
    results = [
        _result({**found, **tracebacks, "reason": _FOLDERS_OF_A_PATH.sub(".../", found["reason"])})
        for found in report["patches"]
    ]
    return Row(about, report["python"], report["packages"], report["gpus"], {result.id: result for result in results})


def read_all(folder: Path = FOLDER) -> dict[str, Row]:
    return {file.stem: _read(file) for file in folder.glob("*.json")}


def record(name: str, row: Row, folder: Path = FOLDER) -> None:
    """Keeps the earlier results of other patches, if they came from the same releases and GPUs."""
    file, results = folder / f"{name}.json", row.patches
    if file.exists():
        earlier = _read(file)
        if (earlier.packages, earlier.gpus) == (row.packages, row.gpus):
            results = {**earlier.patches, **results}
    # One line for each result, so that a diff shows what changed.
    heading = [f'  "{key}": {json.dumps(value)},' for key, value in row._asdict().items() if key != "patches"]
    lines = [
        "    " + json.dumps({key: value for key, value in result._asdict().items() if value})
        for patch_id, result in sorted(results.items())
        if patch_id in ranges()
    ]
    folder.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(["{", *heading, '  "patches": [', ",\n".join(lines), "  ]", "}", ""]), encoding="utf-8")


def disagreements(row: Row) -> Iterator[str]:
    without_a_gpu = [other for other in read_all().values() if row.gpus and not other.gpus]
    for result in row.patches.values():
        affected = ranges().get(result.id)
        if affected is None or any(_shows_without_a_gpu(result, affected, row, other) for other in without_a_gpu):
            continue
        if problem := disagreement(result, affected, row.packages):
            yield f"{result.id}: {problem} ({result.reason})"


def _shows_without_a_gpu(result: Result, affected: Range, row: Row, other: Row) -> bool:
    """A range is about releases. One whose fault shows only on a machine without a GPU belongs in it."""
    if result.outcome != NOT_AFFECTED or affected.package is None or result.id not in other.patches:
        return False
    is_same_release = other.packages[affected.package] == row.packages[affected.package]
    return is_same_release and other.patches[result.id].outcome == FIXED


def disagreement(result: Result, affected: Range, packages: dict[str, str | None]) -> str | None:
    """Within its range a patch may still stand down, if upstream's structure shows that the fault is absent."""
    in_range = affected.package is None or judge(affected, packages[affected.package], forced=False).state is None
    if result.outcome in (FIXED, STILL_BROKEN) and not in_range:
        return "the fault shows outside the declared range"
    if result.outcome == STILL_BROKEN:
        return "the patch does not cure the fault"
    if result.outcome == NOT_AFFECTED and in_range and result.state in (APPLIED, None):
        return "the declared range holds a release without the fault"
    return None


def _read(file: Path) -> Row:
    fields = json.loads(file.read_bytes())
    return Row(**{**fields, "patches": {found["id"]: _result(found) for found in fields["patches"]}})


def _result(fields: dict[str, Any]) -> Result:
    return Result(**{**fields, "stand_ins": tuple(fields.get("stand_ins", ()))})
