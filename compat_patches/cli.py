"""The `compat-patches` command."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence

from . import __version__, report


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="compat-patches", description="Fixes and kernels for quantized models.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.set_defaults(json=False)
    commands = parser.add_subparsers(title="commands")
    report_parser = commands.add_parser("report", help="show the versions found and each patch's state (the default)")
    report_parser.add_argument("--json", action="store_true", help="print JSON")
    as_json = parser.parse_args(arguments).json

    found = report.collect()
    print(json.dumps(found, indent=2) if as_json else report.render(found))
    return 0
