"""AutoAWQ without a GPU. Loading and sound quantization are one patch, so that neither comes without the other."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from compat_patches.editor import Editor, Function, unpatched
from compat_patches.layers.binding import packed_forward

from .._shared.scoped import substituted
from .fast_kernel import weight_of_layer


def back_up_by_copy(module: ModuleType, editor: Editor) -> None:
    """The scale search backs weights up with `.cpu()`, which on the CPU is the tensor that it goes on to multiply."""

    def search(original: Function) -> Function:
        def compute_best_scale(self: Any, x: Any, w_mean: Any, x_mean: Any, block: Any, *args: Any) -> Any:
            backup = {name: tensor.to("cpu", copy=True) for name, tensor in block.state_dict().items()}
            with substituted(block, state_dict=lambda: backup):
                return original(self, x, w_mean, x_mean, block, *args)

        return compute_best_scale

    editor.wrap("AwqQuantizer._compute_best_scale", search, ("self", "x", "w_mean", "x_mean", "module2inspect"))


def load_without_ipex(module: ModuleType, editor: Editor) -> None:
    def loader(original: Function) -> Function:
        def from_quantized(*args: Any, **kwargs: Any) -> Any:
            flags = ("ipex_available", "qbits_available")  # the second until 0.2.7
            has_intels_kernels = any(map(vars(module).get, flags))
            if has_intels_kernels or str(module.get_best_device()) != "cpu":  # a device, while another call runs
                return original(*args, **kwargs)
            # Upstream insists on IPEX when the answer equals the string "cpu", which a device does not.
            with substituted(module, get_best_device=lambda: torch.device("cpu")):
                return original(*args, **kwargs)

        return from_quantized

    editor.wrap("BaseAWQForCausalLM.from_quantized", loader)


def multiply_without_a_gpu(module: ModuleType, editor: Editor) -> None:
    """AutoAWQ has no kernel here. `autoawq.fast-kernel` gives it ours, unless upstream's kernels are asked for."""

    def on_the_cpu(original: Function) -> Function:
        def forward(self: Any, x: torch.Tensor) -> Any:
            return packed_forward(self, x, weight_of_layer) if self.qweight.is_cpu else original(self, x)

        return forward

    if editor.kernels == "upstream":
        editor.wrap("WQLinear_GEMM.forward", on_the_cpu, ("self", "x"))


def refuse_without_backup(module: ModuleType, editor: Editor) -> None:
    """For every patch that lets a quantization get further than it would have: it must not end in corrupt weights."""

    def guard(original: Function) -> Function:
        def quantize(self: Any) -> Any:
            search = module.AwqQuantizer._compute_best_scale
            if unpatched(search) is search and module.get_best_device() == "cpu":
                raise RuntimeError("On the CPU, AutoAWQ corrupts the weights unless the patch autoawq.cpu is on.")
            return original(self)

        return quantize

    editor.wrap("AwqQuantizer.quantize", guard, ("self",))
