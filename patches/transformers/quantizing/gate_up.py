"""gpt-oss interleaves the rows of its experts' gate and up projections. gptqmodel reads a checkpoint's `gate_proj` and
`up_proj` as the two halves of those rows, so we write them that way too.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from compat_patches.layers.experts import OwnGateExpert


def cut_in_halves(block: nn.Module, updates: dict[str, Tensor]) -> None:
    """The block computes what it did. `updates`, which are [K, N], follow their layers."""
    for path, expert in block.named_modules():
        if not isinstance(expert, OwnGateExpert) or not expert.interleaved:
            continue
        (gate_name, gate), (up_name, up), _ = expert.named_children()
        for kind, parameter in gate.named_parameters():
            other = up.get_parameter(kind)
            parameter.data, other.data = _halves(parameter.data, other.data)
        names = f"{path}.{gate_name}", f"{path}.{up_name}"
        if known := [updates[name] for name in names if name in updates]:
            parts = _halves(*(updates.get(name, torch.zeros_like(known[0])).T for name in names))
            updates.update({name: part.T for name, part in zip(names, parts)})
        expert.interleaved = False


def _halves(gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return tuple(half.clone() for half in torch.stack([gate, up], 1).flatten(0, 1).chunk(2))
