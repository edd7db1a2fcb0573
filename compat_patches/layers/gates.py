"""What the experts of a block do between their two products, as one function that stands for them all."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..kernels.triton.matmul.weight_table import NotGroupable
from .experts_watch import owners_of_gate, settings_of
from .known_code import is_known_activation, is_known_function, is_silu, only_computes

if TYPE_CHECKING:
    from ..kernels.triton.ops.activation import Activation

# Takes the gate's and the up projection's outputs side by side, or the latter's alone if there is no gate.
Gate = Callable[[Tensor], Tensor]


def gate_of(experts: nn.Module) -> Gate:
    first, *others = all_of = list[Any](experts.children())
    if any(len(other.projection_names) != len(first.projection_names) for other in others):
        raise NotGroupable("the experts differ in their projections")
    if any(hasattr(expert, "apply_gate") for expert in all_of):
        return _own_gate(all_of)
    act_fn = _activation([expert.act_fn for expert in all_of])
    return functools.partial(_gated, act_fn) if len(first.projection_names) == 3 else act_fn


def fused_gate(gate: Gate, is_gated: bool) -> Activation | None:
    """The kernel's activation that computes the same, if there is one. Its settings are read off a few values."""
    from ..kernels.triton.ops.activation import Activation

    sizes = torch.logspace(-2, 5, 43, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    pairs = torch.cartesian_prod(values, values)
    x = torch.cat([pairs, pairs.flip(0)], 1) if is_gated else values[None]
    x = torch.cat([x, x[:, [0, 2, 1, 3]]]) if is_gated else x
    with torch.no_grad():
        wanted = gate(x.clone())
        for settings in _settings(gate) if is_gated else [{"is_gated": False}]:
            for candidate in (Activation(function, **settings) for function in ("silu", "gelu_tanh", "relu2")):
                if torch.allclose(candidate(x), wanted, rtol=1e-4, atol=1e-6):
                    return candidate
    return None


def _settings(gate: Gate) -> Iterator[dict[str, Any]]:
    """For  f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)  where SiLU's f(1) is sigmoid(alpha)."""
    probes = torch.tensor([[1, 0], [1, 1], [1, 1e30]], dtype=torch.float64, device="cpu")
    at_zero, at_one, far_out = gate(probes).flatten().tolist()
    if 0 < (slope := at_one - at_zero) <= 1:
        found = {"up_offset": at_zero / slope, "limit": (far_out - at_zero) / slope}
        found["alpha"] = math.log(slope / (1 - slope)) if slope < 1 else 1.0
        found = {name: float(f"{value:.5g}") if value < 1e29 else math.inf for name, value in found.items()}
        yield from ({**found, "is_interleaved": is_interleaved} for is_interleaved in (False, True))


def _gated(act_fn: Gate, both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return act_fn(gate) * up


def _interleaved(apply_gate: Gate, both: Tensor) -> Tensor:
    return apply_gate(both.unflatten(-1, (2, -1)).mT.flatten(-2))


def _activation(all_of: list[Any]) -> Gate:
    if not all(map(is_known_activation, all_of)):
        raise NotGroupable("an expert's activation is not one of torch's or transformers', or was changed")
    if all(map(is_silu, all_of)):
        return nn.functional.silu
    first, *others = all_of
    kind = (lambda each: (type(each), settings_of(each))) if isinstance(first, nn.Module) else id
    if any(type(other) is not type(first) or kind(other) != kind(first) for other in others):
        raise NotGroupable("the experts differ in their activation")
    return first  # type: ignore[no-any-return]


def _own_gate(experts: list[Any]) -> Gate:
    first, *others = ((vars(expert).get("apply_gate"), vars(expert).get("interleaved")) for expert in experts)
    if any(other != first for other in others):
        raise NotGroupable("the experts differ in their gate")
    apply_gate: Any = first[0]
    _, *parts = owners_of_gate(apply_gate) or [None]
    if not is_known_function(apply_gate) or not all(only_computes(x) and is_known_function(x.forward) for x in parts):
        raise NotGroupable("the experts' gate is not one of transformers', or was changed")
    return functools.partial(_interleaved, apply_gate) if first[1] else apply_gate
