"""Runs AutoAWQ's unguarded launches on the GPU that holds their tensors. Its other extensions guard themselves."""

from __future__ import annotations

from types import ModuleType

from compat_patches.editor import Editor
from compat_patches.record import Unrelated

from .._shared.guards import on_device_of_input
from .linears import linear_class_name


def guard_launchers(module: ModuleType, editor: Editor) -> None:
    editor.wrap("awq_gemm_triton", on_device_of_input, ("input", "qweight"))
    editor.wrap("awq_dequantize_triton", on_device_of_input, ("qweight",))


def guard_linear(module: ModuleType, editor: Editor) -> None:
    editor.wrap(f"{linear_class_name(module)}.forward", on_device_of_input)


def guard_fused_mlp(module: ModuleType, editor: Editor) -> None:
    editor.wrap("QuantFusedMLP.forward", on_device_of_input)


def guard_fused_moe(module: ModuleType, editor: Editor) -> None:
    if not hasattr(module, "invoke_fused_moe_kernel"):
        raise Unrelated("only 0.2.0 and 0.2.1 launch Triton here")
    editor.wrap("invoke_fused_moe_kernel", on_device_of_input)
