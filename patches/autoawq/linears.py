"""Finds the quantized linear class of one of AutoAWQ's back ends."""

from __future__ import annotations

from types import ModuleType

from compat_patches.record import Unrecognised


def linear_class_name(module: ModuleType) -> str:
    for name, value in vars(module).items():
        if name.startswith("WQLinear_") and isinstance(value, type) and value.__module__ == module.__name__:
            return name
    raise Unrecognised(f"{module.__name__} defines no WQLinear class")


def is_packed(layer: object) -> bool:
    return type(layer).__name__.startswith("WQLinear_")
