"""Gives zero gradients to the experts that got no tokens.

DDP and FSDP wait for the same gradients in every process, but each process routes other tokens.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .convert import is_packed


def packed_experts_of(block: nn.Module) -> nn.Module | None:
    """The block's list of experts, with or without adapters, if they are packed or were separated for that."""
    experts = block._modules.get("experts")
    if not isinstance(experts, nn.ModuleList):
        return None
    return experts if "fused_path" in vars(experts) or any(map(is_packed, experts.modules())) else None


def cover_idle_experts(modules: Iterable[nn.Module]) -> None:
    for block in modules:
        experts = packed_experts_of(block)
        is_trained = experts is not None and any(parameter.requires_grad for parameter in experts.parameters())
        if is_trained and _depend_on_every_expert not in block._forward_hooks.values():
            block.register_forward_hook(_depend_on_every_expert)


def _depend_on_every_expert(block: Any, args: Any, output: Any) -> Any:
    if not torch.is_grad_enabled():
        return output
    trained = [parameter for parameter in block.experts.parameters() if parameter.requires_grad]
    hidden_states, *rest = output if isinstance(output, tuple) else [output]
    hidden_states = _ZeroGradients.apply(hidden_states, *trained)  # type: ignore[no-untyped-call]
    return (hidden_states, *rest) if isinstance(output, tuple) else hidden_states


class _ZeroGradients(torch.autograd.Function):
    """The identity in `x`, which makes the parameters part of the graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *map(torch.zeros_like, ctx.parameters)
