"""Records what reaches the stub CUDA driver, and computes each launch's values."""

import ctypes
from typing import NamedTuple

from compat_patches.patches.probes.stand_in_gpus import driver
from compat_patches.patches.probes.stand_in_gpus.placement import current

from .interpreter import interpret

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


def install(folder):
    driver.install(folder, _record)

    import triton
    from triton.backends.nvidia.driver import CudaLauncher

    class Launcher(CudaLauncher):
        def __init__(self, source, metadata):
            super().__init__(source, metadata)
            self.source, launch = source, self.launch

            def announced(*args):  # our kernels call `launch` itself
                _in_flight[:] = [source]
                launch(*args)

            self.launch = announced

        def __call__(self, *args):
            before = len(launches)
            super().__call__(*args)
            if len(launches) > before:
                interpret(self.source.fn, args[:3], _by_name(self.source, args[_LAUNCH_SETTINGS:]))

    triton.runtime.driver.active.launcher_cls = Launcher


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
