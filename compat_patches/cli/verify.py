"""`compat-patches verify`: shows on this machine which faults are there, and that the patches cure them."""

from __future__ import annotations

import importlib
import json
import os
import platform
import sys
from collections import Counter
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool

from ..engine.declarations import declared_patches
from ..engine.versions import PACKAGES, installed_version
from ..probing.check import OUTCOMES, STILL_BROKEN, Result, check
from ..probing.process import Crashed, Hung, NotStarted, in_fresh_process
from ..probing.run import GPU
from ..record import Patch
from .terminal import wrapped

SCHEMA = 1
_MEMORY_PER_PROBE, _GPU_MEMORY_PER_PROBE = 4 << 30, 2 << 30  # generous, since the machine may have other work


def main(ids: list[str], as_json: bool) -> int:
    """No ids means all. Returns 1 if anything is still broken."""
    declared = [(patch, package) for patch, package in declared_patches() if not ids or patch.id in ids]
    gpus, free_bytes = look_at_gpus()
    results = []
    for result in _check_all(declared, how_many_at_once(free_bytes)):
        results.append(result)
        print(describe(result), file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        patches = [result._asdict() for result in results]
        print(json.dumps({"schema": SCHEMA, **describe_machine(gpus), "patches": patches}, indent=2))
    else:
        counts = Counter(result.outcome for result in results)
        print("\n" + wrapped("; ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES)))
    return int(any(result.outcome == STILL_BROKEN for result in results))


def describe(result: Result) -> str:
    how = " (on a GPU)" if result.ran_on == GPU else ""
    if result.stand_ins:
        how = f" (with stand-ins for {' and '.join(result.stand_ins)})"
    return f"{wrapped(f'{result.id}: {result.outcome}{how}')}\n{wrapped(result.reason, 4)}"


def _check_all(declared: list[tuple[Patch, str]], at_once: int) -> Iterator[Result]:
    with ThreadPool(at_once) as pool:  # unlike an executor, it does not wait for its work after Ctrl-C
        results = pool.imap(lambda declaration: check(*declaration), declared)
        for number, (patch, _) in enumerate(declared, 1):
            show_progress(f"[{number}/{len(declared)}] {patch.id}")
            result = next(results)
            show_progress("")
            yield result


def show_progress(text: str) -> None:
    """On a terminal, whatever is printed next takes this line's place."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def describe_machine(gpus: list[str]) -> dict[str, object]:
    packages = {package: installed_version(package) for package in PACKAGES}
    return {"python": platform.python_version(), "packages": packages, "gpus": gpus}


def look_at_gpus() -> tuple[list[str], int | None]:
    """Their names, and the first one's free memory."""
    show_progress("importing the libraries")
    try:
        return in_fresh_process(_ask_torch, {})
    except (Crashed, Hung, NotStarted):  # no torch, or a broken one, which each check will tell of
        return [], None


def _ask_torch() -> tuple[list[str], int | None]:
    cuda = importlib.import_module("torch").cuda
    if not cuda.is_available():
        return [], None
    return [cuda.get_device_name(index) for index in range(cuda.device_count())], cuda.mem_get_info(0)[0]


def how_many_at_once(free_gpu_bytes: int | None) -> int:
    if sys.platform != "linux":
        return 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [16, len(os.sched_getaffinity(0)), memory // _MEMORY_PER_PROBE]
    if free_gpu_bytes is not None:
        limits.append(free_gpu_bytes // _GPU_MEMORY_PER_PROBE)
    return max(1, min(limits))
