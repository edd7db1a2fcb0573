"""What a probe sets up before it looks for its fault. A probe has its process to itself, so nothing is undone."""

from __future__ import annotations

import importlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

import compat_patches
from compat_patches.probing.run import note_stand_in
from compat_patches.record import CannotCheck


def without(*masking: str) -> None:
    """Turns off the other patches that would hide the fault. Both runs lack them, so the cure is this patch's own."""
    os.environ["COMPAT_PATCHES_DISABLE"] = ",".join([os.environ.get("COMPAT_PATCHES_DISABLE", ""), *masking])
    compat_patches.apply()


def upstream(name: str) -> Any:
    """For a module that the probe needs, and whose import is not what it checks."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise CannotCheck(f"{name} cannot be imported: {reason}") from error


@contextmanager
def gpus(count: int, launching: bool = False) -> Iterator[bool]:
    """Yields whether they are real. Stand-ins serve a machine with none; say if Triton will be `launching` kernels."""
    if torch.cuda.is_available():
        if torch.cuda.device_count() < count:
            raise CannotCheck("needs a second GPU")
        yield True
        return
    from .stand_in_gpus import driver, placement

    note_stand_in("the GPUs")
    with placement.two_devices():
        if launching:
            driver.install(tempfile.mkdtemp())
        with placement.labelled_indexing(), placement.Placement():
            yield False


def hide_gpus() -> None:
    """Call it before anything asks torch about them."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def best_device() -> str:
    return "cuda:0" if torch.cuda.is_available() else "cpu"


class Extension:
    """Takes the place of a compiled extension, and notes how any of its functions is called."""

    def __init__(self, name: str, out_features: int) -> None:
        note_stand_in(name)
        self._out_features = out_features
        self.current_devices: list[int] = []
        self.rows: list[int] = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, x: torch.Tensor, *rest: object) -> torch.Tensor:
        self.current_devices.append(torch.cuda.current_device())
        self.rows.append(x.shape[:-1].numel())
        return x.new_zeros(*x.shape[:-1], self._out_features)


@contextmanager
def refusal(naming: str, of: str) -> Iterator[None]:
    try:
        yield
    except CannotCheck:
        raise
    except Exception as error:
        assert naming in str(error), f"{of} ends in an error that does not name {naming}: {error!r}"
    else:
        raise AssertionError(f"{of} is not refused")


def assert_close(got: torch.Tensor, want: torch.Tensor, what: str) -> None:
    got, want = got.detach().cpu().float(), want.detach().cpu().float()
    error = float((got - want).norm() / want.norm())
    assert error < 5e-3, f"{what} is off by {error:.0%}"
