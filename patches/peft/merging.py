"""`merge_and_unload` makes a packed model dense first. Packing the sum again would round most of the adapter away."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function
from compat_patches.passes.convert import is_packed
from compat_patches.record import Unrelated

from .._shared.export import becoming_dense
from .._shared.scoped import bound


def install(module: ModuleType, editor: Editor) -> None:
    """Before PEFT 0.18, each method has its own `merge_and_unload`."""
    if not wrap_tuners(module, editor):
        raise Unrelated


def wrap_tuners(module: ModuleType, editor: Editor) -> list[str]:
    names = [
        name
        for name, kind in vars(module).items()
        if isinstance(kind, type) and kind.__module__ == module.__name__ and "merge_and_unload" in vars(kind)
    ]
    for name in names:
        editor.wrap(f"{name}.merge_and_unload", _into_dense_layers, ("self",))
    return names


def refusing_packed_layers(original: Function) -> Function:
    def merge_adapter(self: Any, *args: Any, **kwargs: Any) -> Any:
        if any(is_packed(module._modules.get("base_layer")) for module in self.model.modules()):
            raise RuntimeError(
                "`merge_adapter()` cannot write into packed layers, which are read-only. `merge_and_unload()` gives a "
                "dense model, and after `dequantize()` this call works too. For a packed model, save the adapter and "
                "run `compat-patches quantize ADAPTER OUTPUT`."
            )
        return original(self, *args, **kwargs)

    return merge_adapter


def _into_dense_layers(original: Function) -> Function:
    def merge_and_unload(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(map(is_packed, self.model.modules())):
            return original(self, *args, **kwargs)
        names = bound(original, self, *args, **kwargs).arguments.get("adapter_names") or ()
        if unknown := [name for name in names if name not in self.peft_config]:
            raise ValueError(f"Cannot merge {unknown}: the adapters are {list(self.peft_config)}.")
        with becoming_dense(self.model):
            return original(self, *args, **kwargs)

    return merge_and_unload
