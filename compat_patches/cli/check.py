"""`compat-patches check`: what a load of a model would do here. The loader's own code finds that out."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from typing import Any

from ..engine.messages import printable
from .terminal import CommandError, wrapped

SCHEMA = 1
_MOST_FAULTS_SHOWN = 20
_WEIGHT_ONLY = (
    "it runs weight-only: activations and the KV cache are not rounded, though its settings would round them. "
    "COMPAT_PATCHES_KERNELS=upstream gives transformers' own behaviour, where it has one"
)


def main(options: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # some libraries print as they are imported
        try:
            from compat_patches.patches.transformers.loading.inspection import inspect_model
        except ImportError as error:
            raise CommandError(f"check needs torch and transformers 4.40 or later: {error}", 1) from None
        found = inspect_model(options.model, options.revision, options.trust_remote_code)
    report = {"schema": SCHEMA, "will_load": not found.faults, **vars(found)}
    print(json.dumps(report, indent=2) if options.json else render(report))
    return int(not report["will_load"])


def render(report: dict[str, Any]) -> str:
    faults, hidden = report["faults"][:_MOST_FAULTS_SHOWN], len(report["faults"]) - _MOST_FAULTS_SHOWN
    sections = {
        "Format": [", written by ".join(filter(None, [report["format"], report["writer"]]))],
        "Layers": list(map(_describe_layers, report["layers"])),
        "Loader": [report["loader"] and f"{report['loader']}, because {report['loader_reason']}"],
        "Kernel": [*report["kernels"], report["weight_only"] and _WEIGHT_ONLY],
        "generate": [report["generate"]],
        "Memory": _describe_memory(report["memory_bytes"], report["gpus"]),
        "Not checked": report["unchecked"],
        "Faults": [*faults, hidden > 0 and f"and {hidden} more, which --json lists"],
    }
    parts = [
        "\n".join([title, *(wrapped(x, 2) for x in lines if x)]) for title, lines in sections.items() if any(lines)
    ]
    verdict = "is left to transformers" if report["format"] == "GGUF" else "will load"
    return "\n\n".join([*parts, printable(f"{report['model']} {verdict if report['will_load'] else 'will not load'}.")])


def _describe_layers(kind: dict[str, Any]) -> str:
    size, rows = kind["group_size"], kind.get("block_rows", 1)
    if rows == 1:
        groups = "one group for each output" if size == -1 else f"groups of {size}"
    else:
        groups = "one scale" if rows == size == -1 else f"blocks of {rows} outputs" + f" by {size} inputs" * (size > 0)
    codes = kind["type"].upper() if "type" in kind else f"{kind['bits']:g} bits"
    return f"{kind['count']} of {codes}, {groups}{', act-order' if kind['act_order'] else ''}"


def _describe_memory(needed: int | None, gpus: list[dict[str, Any]]) -> list[str]:
    if needed is None:
        return []
    cards = [f"{gpu['name']} has {_size(gpu['free_bytes'])} free, of {_size(gpu['total_bytes'])}" for gpu in gpus]
    if gpus and needed > sum(gpu["free_bytes"] for gpu in gpus):
        cards.append('that is too little, so device_map="auto" will offload some layers, which is slow')
    return [
        f"the loaded model takes {_size(needed)}, and a call needs more for its KV cache",
        *(cards or ["there is no GPU"]),
    ]


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
