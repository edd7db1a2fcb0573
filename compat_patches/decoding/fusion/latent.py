"""Latent attention, as in DeepSeek, over a cache of one latent vector and one rotary key for each token.

The layer's own code expands the whole cache into keys and values at every step. Here the keys' half of that weight goes
on the query instead, and the values' half on the result. It is dequantized anew in each step, so it exists only once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.settings import active
from ...kernels import WeightSpec, choose_kernel
from ...kernels.triton.attention import Prologue
from ...kernels.triton.ops.per_head import per_head
from ...layers.binding import weight_on_our_kernels
from ..attention import Attend
from ..frontend import Frontend
from .attention_probe import Call, Seen, Tables, fused_forward, observe, tables_for, temperature_of
from .lora import base_and_adapter
from .norm import fused_norm_of
from .probing import SideBySide, agree, child_name, giving, is_on_one_device, noise, outcome_of

_LAYERS = ("kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj")
_QUERY_LAYERS = (("q_proj",), ("q_a_proj", "q_a_layernorm", "q_b_proj"))


class FusedLatentAttention:
    """It raises for a layer whose parts do not fit together as it expects."""

    def __init__(self, module: Any, query_names: tuple[str, ...]) -> None:
        self._module, self._query_names = module, query_names
        self._norm, self._expansion = fused_norm_of(module.kv_a_layernorm).norm, _dense_weight(module.kv_b_proj)
        self._latent = module.kv_b_proj.in_features
        self._rope = module.kv_a_proj_with_mqa.out_features - self._latent
        self._nope, self._value = module.qk_nope_head_dim, module.v_head_dim
        self._heads = module.o_proj.in_features // self._value

    def fused(self, side_by_side: SideBySide, attend: Attend, frontend: Frontend) -> Callable[..., Any] | None:
        attempts = (outcome_of(functools.partial(self._prove, each, frontend)) for each in tables_for(self._rope))
        if (proven := next(filter(None, attempts), None)) is None:
            return None
        (seen, tables, prologue), module, nope = proven, self._module, self._nope
        first, *others = (getattr(module, name) for name in self._query_names)
        project = side_by_side([first, module.kv_a_proj_with_mqa])

        def compute(call: Call) -> Tensor:
            q, latent, rope_key = project(call.x).split([first.out_features, self._latent, self._rope], -1)
            q = functools.reduce(lambda x, layer: layer(x), others, q).view(-1, self._heads, nope + self._rope)
            expansion = self._expansion(q.dtype).unflatten(1, (self._heads, -1))  # [latent, heads, key and value]
            absorbed = per_head(q[..., :nope], expansion[..., :nope].permute(1, 2, 0))
            own = prologue._replace(rotary=call.rotary, temperature=call.temperature, rope_query=q[..., nope:])
            k, v = (each.flatten(0, 1)[:, None] for each in (latent, rope_key))
            attended = per_head(
                attend(absorbed, k, v, seen.layer, seen.scores, own), expansion[..., nope:].transpose(0, 1)
            )
            return module.o_proj(attended.view(*call.x.shape[:2], -1))  # type: ignore[no-any-return]

        return fused_forward(module, seen, tables, compute)

    def _prove(self, tables: Tables, frontend: Frontend) -> tuple[Seen, Tables | None, Prologue] | None:
        module, heads, nope, rope = self._module, self._heads, self._nope, self._rope
        widths = [module.config.hidden_size, 64, 64, heads * (nope + rope), self._latent + rope, self._latent]
        widths += [heads * (nope + self._value), heads * self._value, 64]
        x, *early, q, kv, latent, expanded, attended, result = (
            noise(10 + n, 2, 1, w, wide=True) for n, w in enumerate(widths)
        )
        of_query = [*early, q][-len(self._query_names) :]
        stubs = dict(zip((*self._query_names, *_LAYERS), map(giving, (*of_query, kv, latent, expanded, result))))
        stubs["kv_b_proj"] = giving(expanded[:, None])
        seen = observe(module, stubs, x, attended.view(2, heads, -1), tables, frontend)

        q, rope_key, expanded = q.view(2, heads, -1), kv[..., self._latent :], expanded.view(2, heads, -1)
        rotation = None
        if not agree(seen.stored[1], rope_key):
            if (rotation := tables.rotation_from(rope_key, seen.stored[1])) is None:
                return None
            q = torch.cat([q[..., :nope], rotation(q[..., nope:], tables.cos, tables.sin)], -1)
        if temperature := temperature_of(module):
            q = q * temperature.factors().float()[:, None, None]
        key = torch.cat([expanded[..., :nope], seen.stored[1].expand(-1, heads, -1)], -1)
        inputs = (x, *of_query[:-1], x, kv[..., : self._latent], latent, attended)
        got = (seen.stored[0], seen.key, seen.value, seen.output)
        is_right = (
            all(stub.got_only(own) for stub, own in zip(stubs.values(), inputs))
            and all(map(agree, got, (latent, key, expanded[..., nope:], result)))
            and tables.agree(seen.query, q)
        )
        prologue = Prologue((None, self._norm), rotation=rotation) if rotation else Prologue((None, self._norm))
        return (seen, tables if rotation else None, prologue) if is_right else None


def fused_latent_attention(
    module: nn.Module, side_by_side: SideBySide, attend: Attend, frontend: Frontend
) -> Callable[..., Any] | None:
    names = next((own for own in _QUERY_LAYERS if all(child_name(module, name) for name in (*_LAYERS, *own))), None)
    if names is None or not is_on_one_device(module):
        return None
    fused: FusedLatentAttention | None = outcome_of(lambda: FusedLatentAttention(module, names))
    return fused.fused(side_by_side, attend, frontend) if fused else None


def _dense_weight(layer: nn.Module) -> Callable[[torch.dtype], Tensor]:
    """A function that gives a linear layer's [inputs, outputs] weight, with its adapter in it."""
    base, adapter = base_and_adapter(layer)
    packed = weight_on_our_kernels(base)
    if (packed is None and type(base) is not nn.Linear) or (packed or base).bias is not None:
        raise ValueError("it is no plain product")

    def dense(dtype: torch.dtype) -> Tensor:
        if packed is None:
            weight: Tensor = base.weight.T.to(dtype)
        else:
            weight = choose_kernel(WeightSpec.of(packed), dtype, active.kernels).kernel.dequantize(packed)
        if adapter is None:
            return weight
        down, up, scaling = adapter[:3]
        return weight.to(down.dtype).addmm((down * scaling).to(down.dtype).T, up.T).to(dtype)

    return dense
