"""Runs a function of a test module in a fresh interpreter, where imports and variables start from nothing."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_python(*arguments, check=True, timeout=900, **variables):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("COMPAT_PATCHES")}
    environment.pop("TRITON_INTERPRET", None)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**environment, **variables},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def in_fresh_process(function, *arguments, **variables):
    """The arguments must survive `repr`. Keywords are environment variables."""
    code = f"from {function.__module__} import {function.__name__} as function; function(*{arguments!r})"
    return run_python("-c", code, **variables)
