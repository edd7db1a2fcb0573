"""Separate experts for the few families that transformers 4 already fuses, each of which has its own interface."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compat_patches.checkpoints.files import Checkpoint
from compat_patches.layers.experts import Experts, GatedExpert, OwnGateExpert

from ..moe.unfuse import unfuse_experts


class DenselyWeightedExperts(Experts):
    """gpt-oss and Qwen3-VL pass a weight for every expert, not only for those that were chosen."""

    def forward(self, hidden_states: Tensor, routing_weights: Tensor, router_indices: Tensor) -> Tensor:
        rows, weights = hidden_states.flatten(0, -2), routing_weights.gather(1, router_indices)
        return super().forward(rows, router_indices, weights).view_as(hidden_states)


class GraniteBlock(nn.Module):
    """Granite's MoE block, with its experts laid out as transformers 5 has them."""

    def __init__(self, router: Any, experts: Experts) -> None:
        super().__init__()
        self.router, self.experts = router, experts

    def forward(self, layer_input: Tensor) -> tuple[Tensor, Tensor]:
        rows = layer_input.flatten(0, -2)
        logits = self.router.layer(rows).float()
        top_k_logits, top_k_index = logits.topk(self.router.top_k, dim=1)
        return self.experts(rows, top_k_index, top_k_logits.softmax(1).type_as(rows)).view_as(layer_input), logits


class GraniteBlockWithoutLogits(GraniteBlock):
    """As transformers 5 calls it."""

    def forward(self, layer_input: Tensor) -> Any:
        return super().forward(layer_input)[0]


class ParallelLinears(nn.ModuleList):
    """One projection of all of Granite's experts, as GPTQModel names it. The rows come sorted by expert."""

    def forward(self, inputs: Tensor, expert_size: list[int]) -> Tensor:
        return torch.cat([expert(rows) for expert, rows in zip(self, inputs.split(expert_size))])


def separate_experts(model: nn.Module, checkpoint: Checkpoint, wanted: Callable[[str], bool]) -> None:
    """For an empty model. `wanted` gets the path of each module of stacked experts."""
    unfuse_experts(model, wanted)  # Llama 4
    separate_granites_experts(model, checkpoint, GraniteBlock)
    for path, parent in list(model.named_modules()):
        for name, child in parent._modules.items():
            if type(child).__name__ in ("GptOssExperts", "Qwen3VLMoeTextExperts") and wanted(f"{path}.{name}"):
                parent._modules[name] = experts = _of_stacks(child)
                vars(experts)["fused_path"] = f"{path}.{name}"


def separate_granites_experts(model: nn.Module, checkpoint: Checkpoint, block_class: type[GraniteBlock]) -> None:
    """The first releases of transformers 5 still have this interface."""
    is_by_projection = any(".input_linear." in layer for layer in checkpoint.packed_layers)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if not type(child).__name__.startswith("GraniteMoe"):
                continue
            if is_by_projection and type(child).__name__.endswith("ParallelExperts"):
                parent._modules[name] = _parallel_linears(child)
            elif not is_by_projection and hasattr(child, "router") and hasattr(child, "output_linear"):
                parent._modules[name] = block_class(child.router, _granites_experts(child))


def _of_stacks(fused: Any) -> Experts:
    count, inner, hidden = fused.down_proj.shape
    projections = _projections(hidden, inner, fused.down_proj, bias=hasattr(fused, "down_proj_bias"))
    if hasattr(fused, "act_fn"):
        return DenselyWeightedExperts(GatedExpert(projections(), copy.copy(fused.act_fn)) for _ in range(count))
    gate = functools.partial(clamped_swiglu, alpha=fused.alpha, limit=fused.limit)
    return DenselyWeightedExperts(OwnGateExpert(projections(), gate, interleaved=True) for _ in range(count))


def clamped_swiglu(gate_up: Tensor, alpha: float, limit: float) -> Tensor:
    """gpt-oss's activation. Pickles name this function."""
    gate, up = gate_up[..., ::2].clamp(max=limit), gate_up[..., 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)


def _granites_experts(block: Any) -> Experts:
    count, hidden, inner = block.output_linear.weight.shape
    projections = _projections(hidden, inner, block.output_linear.weight, bias=False)
    return Experts(GatedExpert(projections(), copy.copy(block.activation)) for _ in range(count))


def _parallel_linears(fused: Any) -> ParallelLinears:
    experts = ParallelLinears(nn.Sequential() for _ in range(fused.num_experts))
    for expert in experts:
        expert.linear = nn.Linear(fused.input_size, fused.output_size, False, "meta", fused.weight.dtype)
    return experts


def _projections(hidden: int, inner: int, like: Tensor, bias: bool) -> Callable[[], dict[str, nn.Module]]:
    sizes = {"gate_proj": (hidden, inner), "up_proj": (hidden, inner), "down_proj": (inner, hidden)}
    return lambda: {name: nn.Linear(*size, bias, "meta", like.dtype) for name, size in sizes.items()}
