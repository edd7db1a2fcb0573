"""Tells mixtral-offloading's `src.triton_kernels` from the many other modules of that name."""

from __future__ import annotations

import inspect
from types import ModuleType

from compat_patches.editor import has_parameters
from compat_patches.record import Unrelated

_SHARED_PARAMETERS = ("groupsize", "a", "qweight", "scales", "zeros")


def launchers(module: ModuleType) -> dict[int, str]:
    """Bits -> the launcher's name."""
    names = {bits: f"triton_matmul{bits}_transpose" for bits in (2, 3, 4)}
    for bits, name in names.items():
        launcher = vars(module).get(name)
        parameters = (*_SHARED_PARAMETERS, "N", "bias") if bits == 3 else (*_SHARED_PARAMETERS, "bias")
        if not (
            inspect.isfunction(launcher)
            and has_parameters(launcher, parameters)
            and f"matmul{bits}_kernel_transpose" in vars(module)
        ):
            raise Unrelated(f"{module.__name__} is another project's")
    return names
