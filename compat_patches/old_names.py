"""Where the classes that an earlier release's pickles name are today. An entry is never removed."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

MOVED = {
    "compat_patches.kernels.layouts": {"Layout": "compat_patches.old_names:Layout"},
    "compat_patches.layers.module": {
        "QuantizedLinear": "compat_patches.layers.linear:QuantizedLinear",
        "ScaledActivation": "compat_patches.layers.scaled_activation:ScaledActivation",
    },
    "compat_patches.layers.repacking": {
        "RepackingLinear": "compat_patches.layers.linear:QuantizedLinear",
        "new_repacking": "compat_patches.layers.linear:new_unpacked_on_read",
    },
    "compat_patches.layers.divided": {
        "DividedLinear": "compat_patches.layers.tensor_parallel:TensorParallelLinear",
        "Division": "compat_patches.layers.tensor_parallel:ShardSpec",
    },
    "compat_patches.patches.transformers.odd_experts": {
        name: f"compat_patches.layers.experts:{name}"
        for name in ("EvenlySplitExperts", "OwnGateExpert", "UngatedExpert")
    },
    # It is read only during a load, so anything that can hold its attributes will do.
    "compat_patches.patches.transformers.loading.settings": {"Settings": "types:SimpleNamespace"},
}


class Layout:
    """Release 0.1.0 had one tuple for all formats, with the format's name in it."""

    def __new__(cls, name: str, bits: int, inputs: int, outputs: int, group_size: int, zero_offset: int) -> Layout:
        formats = importlib.import_module("compat_patches.formats")
        own = (zero_offset,) if formats.FORMATS[name] is formats.GptqLayout else ()
        return formats.FORMATS[name](bits, inputs, outputs, group_size, *own)  # type: ignore[no-any-return]


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, attribute = MOVED[self.__name__][name].partition(":")
        return getattr(importlib.import_module(module), attribute)


def register() -> None:
    """pickle imports a module's parents first, and so this package, before it looks for the module itself."""
    sys.modules.update({name: _OldModule(name) for name in MOVED})
