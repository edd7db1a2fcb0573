"""Every kernel's examples, for `verify --kernels` and the tests. Importing a kernel's module registers it."""

from __future__ import annotations

import importlib
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..device import GpuInfo
from ..interface import Unavailable
from .runtime import failures

if TYPE_CHECKING:
    from .runtime.compiled import CompiledKernel


def examples(gpu: GpuInfo) -> list[CompiledKernel]:
    from .runtime import registry

    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        if ".jit.pipelined." not in module.name:  # those need Gluon, and matmul/checks.py registers them
            importlib.import_module(module.name)
    variants = (variant for _, entry in sorted(registry.entries.items()) for variant in entry.examples(gpu))
    return list({variant.key: variant for variant in variants}.values())


def check_example(device: torch.device, number: int) -> tuple[bool, str]:
    """Whether it could be built, and what is wrong with it, if anything. The verdict replaces any earlier one."""
    try:
        with failures.building(device):
            from .runtime.launcher import device_for

            place = device_for(device)
    except Unavailable as reason:
        return False, str(reason)
    variant = examples(place.gpu)[number]
    place.build([variant])
    return (False, variant.failure.cause) if variant.failure else (True, place.check([variant])[0])
