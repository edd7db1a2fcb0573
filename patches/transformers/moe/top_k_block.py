"""The MoE block that most families of transformers 4 share, with the call of its experts left open."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Every name that a known top-k loop uses. Any other would be behaviour that `top_k_block` lacks.
_KNOWN_NAMES = """
    F device dtype empty_like experts float functional gate greater index_add_ jitter_noise nn nonzero norm_topk_prob
    num_experts one_hot permute range reshape shape shared_expert shared_expert_gate sigmoid softmax squeeze sum to
    tolist top_k topk torch training uniform_ view where zeros
"""


def is_top_k_loop(names: set[str]) -> bool:
    """Takes the names that a block's `forward` uses."""
    return {"topk", "index_add_"} <= names <= set(_KNOWN_NAMES.split())


def top_k_block(
    block: Any, hidden_states: Tensor, run_experts: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The block's output and its router's logits, in inference. `run_experts` gets (x, topk_ids, topk_weights)."""
    tokens = hidden_states.view(-1, hidden_states.shape[-1])
    logits = block.gate(tokens)
    weights, topk_ids = logits.softmax(dim=1, dtype=torch.float).topk(block.top_k, dim=-1)
    if getattr(block, "norm_topk_prob", True):
        weights = weights / weights.sum(dim=-1, keepdim=True)
    total = run_experts(tokens, topk_ids, weights)
    if hasattr(block, "shared_expert"):
        shared = block.shared_expert(tokens)
        total = total + torch.sigmoid(block.shared_expert_gate(tokens)) * shared
    return total.reshape(hidden_states.shape), logits
