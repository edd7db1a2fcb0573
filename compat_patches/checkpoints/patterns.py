"""Finds the regular expressions in a checkpoint's settings that would take too long, whichever library runs them.

Python cannot stop a match, and its time cannot be told from the pattern alone. So a pattern that is not plainly quick
is tried on the layers' names in another process, which ends itself when its time is up.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MAX_PATTERNS = 50_000
MAX_PATTERN_LENGTH = 100_000
_SECONDS, _SECONDS_FOR_EACH = 2, 0.001
_MATCHES, _FEWEST_NAMES = 10_000, 10  # the names are a sample if there would be more matches than that
_NO_PATTERNS = ("dataset", "meta", "tokenizer")  # free text
_PREFIX = re.compile(r"^(re|\+|-):")  # of compressed-tensors and GPTQModel
_SIGN = re.compile(r"[*+?{(|]")
_REPEATED_GROUP = re.compile(r"\)[*+]|\{")

_TRIAL = """
import faulthandler, json, re, sys
seconds, step, patterns, names = json.load(sys.stdin)
faulthandler.dump_traceback_later(seconds, exit=True)
for number, text in enumerate(patterns):
    print(number, flush=True)
    try:
        pattern = re.compile(text)
    except re.error:
        continue
    for name in names[number % step :: step]:
        pattern.search(name), pattern.fullmatch(name)
"""


def faults_of_patterns(settings: Mapping[str, Any], names: Iterable[str]) -> Iterator[str]:
    """Any text in the settings counts, since each method has keys of its own. `names` are what will be matched."""
    setting_of = {_PREFIX.sub("", text): key for key, text in _texts(settings) if _SIGN.search(text)}
    if len(setting_of) > MAX_PATTERNS:
        yield f"the settings hold {len(setting_of):,} patterns, and the limit is {MAX_PATTERNS:,}"
    elif len(longest := max(setting_of, key=len, default="")) > MAX_PATTERN_LENGTH:
        yield f"{setting_of[longest]} has a pattern of length {len(longest):,}, and the limit is {MAX_PATTERN_LENGTH:,}"
    elif doubtful := [text for text in setting_of if not _is_plainly_quick(text)]:
        seconds = _SECONDS + _SECONDS_FOR_EACH * len(doubtful)
        if slow := _first_slow(doubtful, list(names), seconds):
            yield (
                f"{setting_of[slow]} holds the pattern {slow[:80]!r}, which is too slow: "
                f"this regular expression did not get through the layers' names in {seconds:.0f} s"
            )


def _texts(value: Any, setting: str = "") -> Iterator[tuple[str, str]]:
    """Each string, be it a key or a value, with the top-level setting that it is in."""
    if isinstance(value, str):
        yield setting, value
    elif isinstance(value, Mapping):
        for key, member in value.items():
            if setting or key not in _NO_PATTERNS:
                yield from _texts((key, member), setting or key)
    elif isinstance(value, (list, tuple, set)):
        for member in value:
            yield from _texts(member, setting)


def _is_plainly_quick(text: str) -> bool:
    repeats, choices = text.count("*") + text.count("+"), text.count("(") + text.count("?")
    return len(text) <= 200 and repeats <= 2 and choices <= 3 and not _REPEATED_GROUP.search(text)


def _first_slow(patterns: list[str], names: list[str], seconds: float) -> str | None:
    step = max(1, len(names) // max(_FEWEST_NAMES, _MATCHES // len(patterns)))
    job = json.dumps([seconds, step, patterns, names])
    trial = subprocess.run([sys.executable, "-I", "-S", "-c", _TRIAL], input=job, capture_output=True, text=True)
    started = trial.stdout.split()
    return patterns[int(started[-1])] if trial.returncode and started else None
