"""What rules a graph out before the model has been run."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from compat_patches.engine.settings import active
from compat_patches.kernels import WeightSpec, triton
from compat_patches.layers.binding import BINDING
from compat_patches.layers.moe import has_packed_experts, only_computes
from compat_patches.passes import graphs
from compat_patches.passes.supervisor import Uncapturable

from .attention import KNOWN_IMPLEMENTATIONS


def check_model(model: Any, modules: list[tuple[str, nn.Module]], dtype: torch.dtype) -> list[torch.device]:
    """Raises Uncapturable, or returns the model's GPUs, the embedding's first. `dtype` is that of its activations."""
    config = model.config.get_text_config()
    if config._attn_implementation not in KNOWN_IMPLEMENTATIONS:
        raise Uncapturable(f"its attention is {config._attn_implementation}")
    if getattr(config, "alibi", False):
        raise Uncapturable("its attention has ALiBi's bias")
    devices = {model.get_input_embeddings().weight.device: None}
    for path, module in modules:
        _check_module(path or "the model", module, dtype)
        for tensor in module.parameters(recurse=False):
            if type(tensor) not in (Tensor, nn.Parameter):
                raise Uncapturable(f"{path} has a {type(tensor).__name__}")
            devices[tensor.device] = None
    for device in devices:
        if not graphs.Recorder.supports(device):
            raise Uncapturable(f"it has weights on {device}, and graphs need an NVIDIA GPU")
    if model.training:
        raise Uncapturable("the model is in training mode")
    return list(devices)


def _check_module(path: str, module: Any, dtype: torch.dtype) -> None:
    if not only_computes(module):
        raise Uncapturable(f"{path} has a hook or a `forward` of its own, or is offloaded")
    if isinstance(module, nn.Dropout) and module.training and module.p:
        raise Uncapturable(f"{path} is in training mode")
    if has_packed_experts(module):
        if reason := getattr(vars(module).get(BINDING), "obstacle", None):
            raise Uncapturable(f"{path} cannot use the grouped kernel: {reason}")
    elif hasattr(type(module), "packed_weight") and (weight := module.packed_weight()) is not None:
        if reason := triton.obstacle(WeightSpec.of(weight), dtype, active.kernels):
            raise Uncapturable(f"{path} runs on plain torch: {reason}")
    elif "qweight" in module._buffers:  # an extension may launch on a stream that no capture sees
        raise Uncapturable(f"{path} runs on upstream's kernel")
