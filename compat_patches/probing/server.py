"""Imported by the process that the probes are forked from, so that they share the slow imports."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal

from .. import undo
from .process import TIME_LIMIT_S, set_up_process

# Each may start CUDA, after which a forked process cannot use it.
_WITHOUT_A_GPU = (
    "torch._dynamo",
    "datasets",
    "transformers.modeling_utils",
    "transformers.generation.utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.auto.processing_auto",
)


def _preload(name: str) -> None:
    with contextlib.suppress(Exception):  # the probe that needs it will meet the same error
        importlib.import_module(name)


def _has_gpu() -> bool:
    """Asked in a child, because asking may start CUDA too."""
    child = os.fork()
    if not child:
        try:
            os._exit(importlib.import_module("torch").cuda.device_count())
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] != 0


undo()
set_up_process(os.devnull)
signal.alarm(TIME_LIMIT_S)
_preload("torch")
for _name in () if _has_gpu() else _WITHOUT_A_GPU:
    _preload(_name)
signal.alarm(0)
gc.freeze()  # the quantizers collect garbage at every step
