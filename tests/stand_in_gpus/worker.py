"""Runs tests in one shared second process: the stub driver cannot be unloaded, and imports are slow."""

import atexit
import contextlib
import functools
import gc
import importlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
import torch

from compat_patches.patches.probes.stand_in_gpus import placement

from .. import bystanders
from ..processes import ROOT
from . import driver

_FIXTURES = ("monkeypatch", "patches", "tmp_path")


def on_stand_in_gpus(test):
    """The test's parameters must survive JSON. Of the fixtures, it may ask for those in `_FIXTURES`."""

    @functools.wraps(test)
    def forwarded(**parameters):
        if torch.cuda.is_available():
            pytest.skip("the stub driver cannot take the place of a real one")
        if _worker().poll() is not None:
            _worker.cache_clear()
        worker = _worker()
        print(json.dumps([test.__module__, test.__name__, parameters]), file=worker.stdin, flush=True)
        outcome, text = json.loads(worker.stdout.readline() or '["failed", "the worker died; see its stderr"]')
        if outcome == "skipped":
            pytest.skip(text)
        if outcome != "passed":
            pytest.fail(text, pytrace=False)

    signature = inspect.signature(test)
    forwarded.__signature__ = signature.replace(
        parameters=[parameter for name, parameter in signature.parameters.items() if name not in _FIXTURES]
    )
    return forwarded


@functools.cache
def _worker():
    unwanted = ("COMPAT_PATCHES", "TRITON_INTERPRET", "LD_PRELOAD")  # the interpreter skips the pointer check
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    home = tempfile.TemporaryDirectory()
    environment.update(CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1", HF_MODULES_CACHE=home.name, OMP_NUM_THREADS="1")
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    worker = subprocess.Popen(
        command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    atexit.register(home.cleanup)
    atexit.register(worker.communicate)  # closes its input, at which it ends
    return worker


def serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the libraries print is not a reply
    with tempfile.TemporaryDirectory() as folder, placement.two_devices(), bystanders.left_unsearched():
        driver.install(folder)
        for line in sys.stdin:
            try:
                _run(*json.loads(line))
                reply = ["passed", ""]
            except pytest.skip.Exception as skip:
                reply = ["skipped", skip.msg]
            except (Exception, pytest.fail.Exception):
                reply = ["failed", traceback.format_exc()]
            print(json.dumps(reply), file=replies, flush=True)


def _run(module, name, parameters):
    import compat_patches

    test = getattr(importlib.import_module(module), name).__wrapped__
    gc.freeze()  # else each `apply()` visits all that the imports made
    with contextlib.ExitStack() as stack:
        monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())

        def patches(**variables):
            for variable, value in variables.items():
                monkeypatch.setenv(variable, value)
            compat_patches.apply()

        patches(COMPAT_PATCHES_STRICT="1")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fixtures = dict(zip(_FIXTURES, (monkeypatch, patches, folder)))
        wanted = {name: value for name, value in fixtures.items() if name in inspect.signature(test).parameters}
        torch.manual_seed(0)
        placement.current.index = 0
        driver.launches.clear()
        with placement.Placement():
            test(**parameters, **wanted)
