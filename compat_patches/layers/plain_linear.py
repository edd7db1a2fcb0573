"""Whether `QuantizedLinear` can take the place of a model's own class of linear layer."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn


def is_plain_linear(layer: Any) -> bool:
    """Whether it only multiplies and adds its bias. Falcon's class does; DeepSeek V4's cuts its weight into blocks.

    A `forward` of the class's own is tried on a small weight, so the layer itself may be empty.
    """
    if type(layer).forward is nn.Linear.forward or type(layer).__name__ == "Conv1D":
        return True
    values = torch.arange(8 * 13, dtype=torch.float32, device="cpu").sin().view(13, 8) * 100  # enough to meet a clamp
    x, weight, bias = values[None, :4], values[4:12], None if getattr(layer, "bias", None) is None else values[12]
    probe = copy.copy(layer)
    vars(probe)["_parameters"] = {**layer._parameters, "weight": weight, "bias": bias}
    try:
        return torch.allclose(type(layer).forward(probe, x.clone()), nn.functional.linear(x, weight, bias), atol=0.1)
    except Exception:  # its code needs more than a weight and a bias
        return False
