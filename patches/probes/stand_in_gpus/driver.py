"""Puts a stub CUDA driver beneath Triton. It lets a kernel reach only the memory of the current device."""

from __future__ import annotations

import ctypes
import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from compat_patches.kernels.device import GpuInfo
from compat_patches.record import CannotCheck

from .placement import current, owners

_callbacks: list[object] = []  # ctypes frees a callback that nothing refers to


def install(folder: str, on_launch: Callable[[int, Any, Any], None] = lambda *launch: None) -> None:
    """Once in a process, and for good. `folder` takes the stub and Triton's cache.

    `on_launch` gets the device that the kernel was loaded on, its grid, and its parameters.
    """
    headers = Path(sysconfig.get_path("include"), "Python.h")
    if sys.platform != "linux" or not shutil.which("gcc") or not headers.exists():
        raise CannotCheck("needs a GPU, or Linux with gcc and Python.h to build a stand-in for its driver")
    _load_stub(Path(folder), on_launch)
    os.environ.update(TRITON_LIBCUDA_PATH=folder, TRITON_CACHE_DIR=folder)
    mock.patch.object(GpuInfo, "needs_self_check", False).start()  # the stub computes nothing
    vars(torch._C)["_cuda_getCurrentRawStream"] = lambda index: 0
    vars(torch._C._dynamo.guards)["_empty_strided_cuda"] = _empty_strided
    try:
        _activate(folder)
    except (ImportError, AttributeError) as error:
        raise CannotCheck(f"needs a GPU, or a Triton that the stand-in driver fits: {error}") from error


def _activate(folder: str) -> None:
    """Triton would choose no driver, since torch finds no GPU."""
    import triton

    vars(triton.runtime.autotuner)["do_bench"] = _benchmark  # where Triton looks for it up to 3.1
    if triton.__version__.startswith("2."):
        vars(importlib.import_module("triton.common.build"))["libcuda_dirs"] = lambda: [folder]
        drivers = importlib.import_module("triton.runtime.driver")
        drivers.driver._obj = drivers.CudaDriver()
    else:
        driver = importlib.import_module("triton.backends.nvidia.driver").CudaDriver()
        driver.get_benchmarker = lambda: _benchmark
        triton.runtime.driver.set_active(driver)


def _load_stub(folder: Path, on_launch: Callable[[int, Any, Any], None]) -> None:
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("libcuda.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
    (folder / "libcuda.so").symlink_to(library)
    stub = ctypes.CDLL(str(library))
    if not hasattr(ctypes.CDLL(library.name), "is_reachable"):  # Triton gets the first that was loaded by that name
        raise CannotCheck("needs a visible GPU: NVIDIA's driver is loaded, so a stand-in cannot take its place")
    launch_type = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
    for name, callback in {
        "current_device": ctypes.CFUNCTYPE(ctypes.c_int)(lambda: current.index),
        "is_reachable": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64)(_is_reachable),
        "on_launch": launch_type(on_launch),
    }.items():
        _callbacks.append(callback)
        ctypes.c_void_p.in_dll(stub, name).value = ctypes.cast(callback, ctypes.c_void_p).value


def _is_reachable(address: int) -> bool:
    return owners.get(address) == torch.device("cuda", current.index)


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu").to("cuda")


def _benchmark(launch: Callable[[], object], **settings: object) -> list[float]:
    launch()
    return [1.0, 1.0, 1.0]
