"""Puts a stub CUDA driver beneath Triton. It lets a kernel reach only the memory of the current device."""

import ctypes
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

from .interpreter import interpret
from .placement import current, owners

_C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
_LAUNCH_SETTINGS = 9  # grid, stream, function, two kinds of metadata and two hooks precede a kernel's arguments


class Launch(NamedTuple):
    """What reached the driver."""

    kernel: str
    device: int
    loaded_on: int
    grid: tuple
    arguments: dict


launches = []
_in_flight = []  # the source of the kernel that is being launched
_callbacks = []  # ctypes frees a callback that nothing refers to


def install(folder):
    """Once in a process, and for good. `folder` takes the stub and Triton's cache."""
    _load_stub(Path(folder))
    os.environ.update(TRITON_LIBCUDA_PATH=folder, TRITON_CACHE_DIR=folder)

    import triton
    from triton.backends.nvidia.driver import CudaDriver, CudaLauncher

    class Launcher(CudaLauncher):
        def __init__(self, source, metadata):
            super().__init__(source, metadata)
            self.source = source

        def __call__(self, *args):
            _in_flight[:], before = [self.source], len(launches)
            super().__call__(*args)
            values = args[_LAUNCH_SETTINGS:]
            if len(launches) > before and any(hasattr(value, "data_ptr") for value in values):  # not raw addresses
                interpret(self.source.fn, args[:3], _by_name(self.source, values))

    driver = CudaDriver()
    driver.launcher_cls = Launcher
    driver.get_current_stream = lambda index: 0
    driver.get_benchmarker = lambda: _benchmark
    triton.runtime.autotuner.do_bench = _benchmark  # where Triton 3.1 looks for it
    triton.runtime.driver.set_active(driver)


def _load_stub(folder):
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("libcuda.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
    (folder / "libcuda.so").symlink_to(library)
    stub = ctypes.CDLL(str(library))  # later loads of that soname get this copy
    launch_type = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
    for name, callback in {
        "current_device": ctypes.CFUNCTYPE(ctypes.c_int)(lambda: current.index),
        "is_reachable": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64)(_is_reachable),
        "on_launch": launch_type(_record),
    }.items():
        _callbacks.append(callback)
        ctypes.c_void_p.in_dll(stub, name).value = ctypes.cast(callback, ctypes.c_void_p).value


def _is_reachable(address):
    return owners.get(address) == torch.device("cuda", current.index)


def _record(loaded_on, grid, parameters):
    """Reads the parameters as the compiled kernel would: by position, with the types of its signature."""
    (source,) = _in_flight
    constants, arguments = _constants(source), {}
    for key, kind in source.signature.items():
        name = _name(source, key)
        if name not in constants and kind != "constexpr":
            c_type = ctypes.c_uint64 if kind.startswith("*") else _C_TYPES[kind]
            arguments[name] = c_type.from_address(parameters[len(arguments)]).value
    launches.append(Launch(source.fn.__name__, current.index, loaded_on, tuple(grid[:3]), arguments))


def _name(source, key):
    """Triton's releases refer to a parameter by name, by position, or by a path that starts with its position."""
    return key if isinstance(key, str) else source.fn.arg_names[key[0] if isinstance(key, tuple) else key]


def _constants(source):
    return {_name(source, key): value for key, value in source.constants.items()}


def _by_name(source, values):
    if len(values) == len(source.fn.params):
        return dict(zip(source.fn.arg_names, values))
    constants, rest = _constants(source), iter(values)  # older Triton leaves out the compile-time arguments
    return {p.name: constants[p.name] if p.is_constexpr else next(rest) for p in source.fn.params}


def _benchmark(launch, **settings):
    launch()
    return [1.0, 1.0, 1.0]
