"""Keeps auto-gptq's back ends on the GPU that holds their tensors. The other launches guard themselves."""

from __future__ import annotations

from types import ModuleType

from compat_patches.editor import Editor

from .._shared.guards import on_device_of_input, on_device_of_weights


def guard_forward(module: ModuleType, editor: Editor) -> None:
    editor.wrap("QuantLinear.forward", on_device_of_input)


def guard_post_init(module: ModuleType, editor: Editor) -> None:
    editor.wrap("QuantLinear.post_init", on_device_of_weights)
