"""`compat-patches report`: the versions, what will run here, what is wrong, and then each patch's state."""

from __future__ import annotations

import json
import os
import platform
from typing import Any

from .. import __version__
from ..record import DISABLED, FAILED, NOT_INSTALLED, UNRECOGNISED
from .enable import pth_file
from .survey import Survey, packages, survey
from .terminal import wrapped

SCHEMA = 1


def main(as_json: bool) -> int:
    report = _known_at_once()
    if not as_json:
        print(_render(_opening_sections(report)), end="\n\n", flush=True)
    found = survey()
    report.update(
        packages=found.packages,
        gpus=found.gpus,
        gpu_problem=found.gpu_problem,
        kernels=found.kernels,
        speed=found.speed,
        problems=_problems(found),
        patches=[status._asdict() for status in found.statuses],
    )
    print(json.dumps(report, indent=2) if as_json else _render(_other_sections(report)))
    return 0


def _known_at_once() -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "version": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "enabled": os.path.exists(pth_file()),
        "variables": {name: value for name, value in sorted(os.environ.items()) if name.startswith("COMPAT_PATCHES")},
        "packages": packages(),
    }


def _problems(found: Survey) -> list[str]:
    problems = list(found.failures)
    if found.gpu_problem and not any(failure in found.gpu_problem for failure in problems):
        problems.append(f"the GPUs are {found.gpu_problem}")
    if off := [status.id for status in found.statuses if status.state == DISABLED]:
        problems.append("every patch is off" if len(off) == len(found.statuses) else f"turned off: {', '.join(off)}")
    problems += [
        f"{s.id} is not on ({s.state}: {s.reason})" for s in found.statuses if s.state in (FAILED, UNRECOGNISED)
    ]
    releases = (status.reason.partition(";")[0] for status in found.statuses)
    return [*problems, *dict.fromkeys(release for release in releases if ", untested (" in release)]


def _opening_sections(report: dict[str, Any]) -> dict[str, list[str]]:
    return {
        f"compat-patches {report['version']}": [
            f"Python {report['python']} on {report['platform']}",
            *(["enabled at every start of Python"] if report["enabled"] else []),
            *(f"{name}={value}" for name, value in report["variables"].items()),
        ],
        "Packages": [f"{name:<13} {version or 'not installed'}" for name, version in report["packages"].items()],
    }


def _other_sections(report: dict[str, Any]) -> dict[str, list[str]]:
    gpus = [
        f"cuda:{index}: {gpu['name']}, capability {gpu['capability']}, {gpu['memory_gib']} GiB"
        for index, gpu in enumerate(report["gpus"])
    ]
    absent = {patch["id"] for patch in report["patches"] if patch["state"] == NOT_INSTALLED}
    formats: dict[tuple[str, str], list[str]] = {}
    for row in report["kernels"]:
        if row["patch"] not in absent:
            formats.setdefault((row["route"], row["kernel"]), []).append(row["format"])
    return {
        "GPUs": gpus or [report["gpu_problem"] or "torch sees none"],
        "Kernels": [f"{', '.join(names)} through {route}: {kernel}" for (route, kernel), names in formats.items()],
        "Speed": report["speed"],
        "Problems": report["problems"] or ["none found"],
        "Patches": [f"{patch['id']}: {patch['state']} ({patch['reason']})" for patch in report["patches"]],
    }


def _render(sections: dict[str, list[str]]) -> str:
    """Each entry says what it is about, so the text survives a paste that drops the indentation."""
    return "\n\n".join(
        "\n".join([title, *(wrapped(line, 2) for line in lines)]) for title, lines in sections.items() if lines
    )
