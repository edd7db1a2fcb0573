"""Later releases of PEFT take a stack of experts to be [experts, outputs, inputs], unless it is marked as transposed.

transformers 4 marks none, and Llama 4's are never marked. PEFT then adapts the transpose: `lora_A` has the outputs.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from compat_patches.layers.experts import Experts


def is_mirrored(experts: Any) -> bool:
    """Whether this PEFT would do so with the dense block that these experts stand for."""
    from peft.tuners.lora.layer import ParamWrapper

    is_unmarked = "fused_path" in vars(experts) and type(experts) is not Experts
    return is_unmarked and "_did_swap_in_out_features" in ParamWrapper.update_layer.__code__.co_names


def mirror(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The `lora_A` and `lora_B` that give each expert the transpose of its update."""
    by_a, by_b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts))
    return by_b.permute(2, 1, 0).flatten(0, 1).contiguous(), by_a.permute(2, 1, 0).flatten(1).contiguous()
