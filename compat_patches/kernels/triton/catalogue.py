"""Every kernel's examples, for `verify --kernels` and the tests. Importing a kernel's module registers it."""

from __future__ import annotations

import importlib
import pkgutil
from pathlib import Path

from ..device import GpuInfo
from .runtime import registry
from .runtime.compiled import CompiledKernel


def examples(gpu: GpuInfo) -> list[CompiledKernel]:
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        if gpu.has_pipelined_kernel or not (".pipelined." in module.name or "tensor_maps" in module.name):
            importlib.import_module(module.name)
    variants = (variant for entry in list(registry.entries.values()) for variant in entry.examples(gpu))
    return list({variant.key: variant for variant in variants}.values())
