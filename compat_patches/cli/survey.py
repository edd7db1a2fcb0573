"""The slow part of the report. It imports the libraries, in another process, since an import can end one."""

from __future__ import annotations

import contextlib
import importlib
import io
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ..engine.declarations import declared_patches
from ..engine.messages import summary_of
from ..engine.registry import registry
from ..engine.versions import PACKAGES, installed_version, ranges
from ..probing.process import TIME_LIMIT_S
from ..record import APPLIED, UNRECOGNISED, WAITING, Status
from . import machine

_NEIGHBOURS = ("gptqmodel", "compressed-tensors", "auto-round", "hqq")  # which we do not patch, but work beside

Importer = Callable[[str], "str | None"]


class Survey(NamedTuple):
    packages: dict[str, str | None]
    gpus: list[dict[str, Any]]
    gpu_problem: str | None
    kernels: list[machine.Row]
    speed: list[str]
    statuses: list[Status]
    failures: dict[str, str]  # of imports, by library
    idle_gpu: str | None = None
    crash: str | None = None  # what ended the survey early


def packages() -> dict[str, str | None]:
    patched = [*PACKAGES, *(affected.package for affected in ranges().values() if affected.package)]
    versions = {package: installed_version(package) for package in (*patched, *_NEIGHBOURS)}
    return {package: version for package, version in versions.items() if version or package in patched}


def survey() -> Survey:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process, step = context.Process(target=_in_child, args=(sender,)), "starting Python"
    with sender, _children_do_not_warn():
        process.start()
    try:
        while receiver.poll(TIME_LIMIT_S):
            if isinstance(news := receiver.recv(), Survey):
                return news
            step = news
        fate = f"{step} did not end within {TIME_LIMIT_S} s"
    except EOFError:
        process.join()
        fate = f"{step} ends the process, with exit code {process.exitcode}"
    finally:
        process.kill()
        process.join()
    unknown = f"unknown, because {fate}"
    return Survey(packages(), [], unknown, machine.unknown_kernels(unknown), [], registry.status(), {}, crash=fate)


@contextlib.contextmanager
def _children_do_not_warn() -> Iterator[None]:
    """This process has already warned of a bad variable or plugin. A child gets its options from `sys`."""
    sys.warnoptions.append("ignore")
    try:
        yield
    finally:
        sys.warnoptions.pop()


def _in_child(sender: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some libraries print as they are imported
    failures: dict[str, str | None] = {}

    def load(module: str) -> str | None:
        """Why the module cannot be imported, if so."""
        if module not in failures:
            sender.send(f"importing {module}")
            failures[module] = _import_quietly(module)
        return failures[module]

    gpus, gpu_problem = _gpus(load, sender)
    statuses = _settled_statuses(load)
    if installed_version("gptqmodel"):
        load("gptqmodel")
    sender.send("looking at the kernels")
    kernels = machine.kernels(statuses, broken={module for module, failure in failures.items() if failure})
    of_whole_libraries = {module: failure for module, failure in failures.items() if failure and "." not in module}
    speed, idle_gpu = machine.speed(statuses), machine.idle_gpu(has_gpu=bool(gpus))
    sender.send(Survey(packages(), gpus, gpu_problem, kernels, speed, statuses, of_whole_libraries, idle_gpu))


def _gpus(load: Importer, sender: Connection) -> tuple[list[dict[str, Any]], str | None]:
    """With the reason, if they cannot be listed. A broken torch or driver is just when a report is wanted."""
    problem = load("torch") if installed_version("torch") else "torch is not installed"
    sender.send("asking torch for the GPUs")
    try:
        return ([], f"unknown, because {problem}") if problem else (machine.gpus(), None)
    except Exception as error:
        return [], f"unknown, because of {summary_of(error)}"


def _settled_statuses(load: Importer) -> list[Status]:
    """Imports what the patches wait for. Only then is its structure known, or a version that has no metadata."""
    unsettled = {status.id for status in registry.status() if status.state in (WAITING, UNRECOGNISED)}
    errors = {p.id: _import_targets(list(p.fixes), load) for p, _ in declared_patches() if p.id in unsettled}
    statuses = []
    for status in registry.status():
        error = errors.get(status.id) if status.state in (WAITING, APPLIED, UNRECOGNISED) else None
        statuses.append(status._replace(reason=f"{status.reason}; {error}") if error else status)
    return statuses


def _import_targets(modules: list[str], load: Importer) -> str | None:
    """Why the patch's main target cannot be imported, if so. Other targets are absent from some releases."""
    if "*" in modules[0]:
        return None
    if of_library := load(modules[0].partition(".")[0]):
        return of_library
    errors = [load(module) for module in modules if "*" not in module]
    return errors[0]


def _import_quietly(module: str) -> str | None:
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            return f"importing {module} fails here with {summary_of(error)}"
    return None
