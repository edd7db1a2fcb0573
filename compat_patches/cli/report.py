"""`compat-patches report`: on one screen, what is installed, what will be fast here, and what is wrong."""

from __future__ import annotations

import json
import os
import platform
from collections import Counter, defaultdict
from typing import Any

from .. import __version__
from ..record import NOT_INSTALLED
from .enable import pth_file
from .machine import LOADER, US, Row
from .problems import problems
from .survey import packages, survey
from .terminal import labelled, wrapped

SCHEMA = 1
_LABEL_WIDTH = 11

Sections = dict[str, list[str]]


def main(as_json: bool, lists_all: bool = False) -> int:
    report = _known_at_once()
    if not as_json:
        print(wrapped("compat-patches {version}, Python {python} on {platform}".format_map(report)))
        print(_render(_opening_sections(report)), flush=True)
    found = survey()
    report.update(
        packages=found.packages,
        gpus=found.gpus,
        gpu_problem=found.gpu_problem,
        kernels=found.kernels,
        speed=found.speed,
        problems=problems(found),
        patches=[status._asdict() for status in found.statuses],
    )
    print(json.dumps(report, indent=2) if as_json else _render(_other_sections(report, lists_all)))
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


def _opening_sections(report: dict[str, Any]) -> Sections:
    installed = [f"{name} {version}" for name, version in report["packages"].items() if version]
    return {
        "Settings": [
            *(["enabled at every start of Python"] if report["enabled"] else []),
            *(f"{name}={value}" for name, value in report["variables"].items()),
        ],
        "Installed": [", ".join(installed) or "none of the libraries"],
    }


def _other_sections(report: dict[str, Any], lists_all: bool) -> Sections:
    cards = Counter("{name}, capability {capability}, {memory_gib} GiB".format_map(gpu) for gpu in report["gpus"])
    gpus = [card if count == 1 else f"{count} of {card}" for card, count in cards.items()]
    each_patch = ["{id}: {state} ({reason})".format_map(patch) for patch in report["patches"]]
    return {
        "GPUs": gpus or [report["gpu_problem"] or "torch sees none"],
        "Formats": _formats(report["kernels"]),
        "Speed": report["speed"],
        "Problems": report["problems"] or ["none found"],
        "Patches": each_patch if lists_all else _patches_by_library(report["patches"]),
    }


def _formats(rows: list[Row]) -> list[str]:
    by_layers = defaultdict(list)
    for row in rows:
        if row["patch"] == LOADER and row["layers"]:
            by_layers[row["layers"]].append(row["format"])
    lines = [
        f"our loader reads {', '.join(names)}"
        if layers == US
        else f"{', '.join(names)}: left to the layers of {layers}, so our kernels and fast `generate` do not run"
        for layers, names in by_layers.items()
    ]
    if libraries := [row["route"] for row in rows if row["patch"] != LOADER and row["layers"] == US]:
        lines.append(f"our kernels also run the layers of {', '.join(dict.fromkeys(libraries))}")
    return lines


def _patches_by_library(patches: list[dict[str, str]]) -> list[str]:
    states: dict[str, Counter[str]] = defaultdict(Counter)
    for patch in patches:
        if patch["state"] != NOT_INSTALLED:
            states[patch["id"].partition(".")[0]][patch["state"]] += 1
    lines = [
        f"{library}: " + ", ".join(f"{count} {state}" for state, count in counts.most_common())
        for library, counts in states.items()
    ]
    return [*lines, "`compat-patches report --all` lists each"]


def _render(sections: Sections) -> str:
    return "\n".join(labelled(title, lines, _LABEL_WIDTH) for title, lines in sections.items() if lines)
