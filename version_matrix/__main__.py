"""Builds pinned stacks, runs the probes on each, records the results and writes the pages that show them.

Run it in a checkout. It fails if a result contradicts a declared range.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from compat_patches.engine.declarations import built_in_patches
from compat_patches.engine.settings import nearest

from . import pages, results

ROOT = Path(__file__).parent.parent
STACKS = Path(__file__).with_name("stacks")
NEWEST = "newest"


class Unmeasured(Exception):
    """A stack could not be built, or `verify` gave no results."""


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    patterns = options.patches or [patch.id for patch, _ in built_in_patches()]
    problems = []
    for name in options.stacks:
        print(f"== {name}", file=sys.stderr, flush=True)
        try:
            row = _measure(sys.executable, options.here[1], patterns) if options.here else _on_stack(name, patterns)
        except Unmeasured as reason:
            problems.append(f"{name}: {reason}")
            continue
        results.record(name, row, options.output)
        problems += [f"{name}: {problem}" for problem in results.disagreements(row)]
    if options.output == results.FOLDER:
        for file, text in pages.render(results.read_all()).items():
            (ROOT / "docs" / file).write_text(text, encoding="utf-8")
    if options.stacks:
        print("\n".join(problems) or "The results agree with the declared ranges.")
    return int(bool(problems))


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    known = sorted(file.stem for file in STACKS.glob("*.txt"))
    parser = argparse.ArgumentParser(prog="python -m version_matrix", description=__doc__)
    parser.add_argument("stacks", nargs="*", metavar="STACK", help=f"by default, all but `{NEWEST}`, which has no pins")
    parser.add_argument("--patches", nargs="+", metavar="ID", help="ids or globs; the other results are kept")
    parser.add_argument("--output", type=Path, default=results.FOLDER, help="a folder for results; no page is written")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--here", nargs=2, metavar=("NAME", "ABOUT"), help="record this interpreter and its GPUs")
    instead.add_argument("--pages", action="store_true", help="only write the pages")
    options = parser.parse_args(arguments)
    for name in options.stacks:
        if name not in known:
            parser.exit(2, f"There is no stack {name!r}; the nearest is {nearest(name, known)}\n")
    if options.stacks and (options.here or options.pages):
        parser.error("--here and --pages take no STACK")
    if options.here:
        options.stacks = options.here[:1]
    elif not options.stacks and not options.pages:
        options.stacks = [name for name in known if name != NEWEST]
    return options


def _on_stack(name: str, patterns: list[str]) -> results.Row:
    about = (STACKS / f"{name}.txt").read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
    with tempfile.TemporaryDirectory() as afresh:
        variables = {**os.environ, "VENVS": afresh} if name == NEWEST else None
        built = subprocess.run(
            [ROOT / "scripts" / "environment", name], env=variables, stdout=subprocess.PIPE, text=True
        )
        if built.returncode:
            raise Unmeasured("the stack could not be built")
        return _measure(f"{built.stdout.strip()}/bin/python", about, patterns)


def _measure(python: str, about: str, patterns: list[str]) -> results.Row:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("COMPAT_PATCHES")}
    command = [python, "-m", "compat_patches", "verify", "--json", *patterns]
    verified = subprocess.run(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE)
    if not verified.stdout:
        raise Unmeasured(f"`verify` ended with exit code {verified.returncode} and no results")
    report = json.loads(verified.stdout)
    for found in report["patches"]:
        if found["traceback"]:
            print(f"{found['id']}: {found['traceback']}", file=sys.stderr)
    return results.from_verify(report, about)


if __name__ == "__main__":
    sys.exit(main())
