"""An attention layer in three launches: q, k and v; then their norms, the rotation and attention; then the output."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...graphs.guard import CaptureGuard
from ...kernels.triton.attention import Prologue, Scores
from ...kernels.triton.ops.norm import RmsNorm
from ...torch_internals import scaled_dot_product_attention
from ..attention import Attend, Interception
from ..frontend import Frontend, Past
from .norm import FusedNorm
from .probing import SideBySide, Stub, agree, giving, is_on_one_device, noise, outcome_of, with_stubs

_INPUT_LAYERS = (("q_proj", "k_proj", "v_proj"), ("qkv_proj",))
_FAR_POSITION = 10**6  # some families scale their queries beyond their original context


class _Proven(NamedTuple):
    layer: int
    scores: Scores
    rotates: bool
    results: int  # how many values `forward` returns: the output, the weights, and in older code the cache


class FusedAttention:
    def __init__(self, module: Any, names: tuple[str, ...], norms: tuple[RmsNorm, RmsNorm] | None) -> None:
        config, self._width = module.config, module.head_dim
        kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        self._heads = [config.num_attention_heads, kv_heads, kv_heads]
        rope = getattr(config, "rope_parameters", None) or {}
        self._rotary_width = int(
            self._width * (rope.get("partial_rotary_factor") or getattr(config, "partial_rotary_factor", None) or 1)
        )
        self._module, self._names, self._norms = module, names, norms
        self._own_forward, self._signature = module.forward, inspect.signature(module.forward)
        self._own_rotary = vars(module._modules.get("rotary_emb") or self).get("shared")

    def forward_by(self, proven: _Proven, side_by_side: SideBySide, attend: Attend) -> Callable[..., Any]:
        qkv = side_by_side([getattr(self._module, name) for name in self._names])

        def forward(*args: Any, **kwargs: Any) -> Any:
            given = self._signature.bind(*args, **kwargs).arguments
            x, rotary = given["hidden_states"], self._cos_and_sin(given) if proven.rotates else None
            fits = rotary is not None and all(each.shape[1:] == (x.shape[1], self._rotary_width) for each in rotary)
            if x.dim() != 3 or (proven.rotates and not fits):
                return self._own_forward(*args, **kwargs)
            sequences, tokens, _ = x.shape
            q, k, v = qkv(x).view(sequences * tokens, -1, self._width).split(self._heads, 1)
            prologue = Prologue(self._norms, rotary and (_by_row(rotary[0], x), _by_row(rotary[1], x)))
            attended = attend(q, k, v, proven.layer, proven.scores, prologue)
            out = self._module.o_proj(attended.view(sequences, tokens, -1))
            return (out, None, given.get("past_key_value"))[: proven.results]

        return forward

    def _cos_and_sin(self, given: dict[str, Any]) -> Any:
        if given.get("position_embeddings") is None and self._own_rotary:
            return self._own_rotary.for_positions(given["hidden_states"], given["position_ids"])
        return given.get("position_embeddings")

    def prove(self, frontend: Frontend) -> _Proven | None:
        """Runs the module's own code, and follows what reaches attention and what becomes of its result."""
        width, turned = self._width, self._rotary_width
        x, result = noise(0, 2, 1, self._module.config.hidden_size, wide=True), noise(1, 2, 1, 64, wide=True)
        qkv, attended = (
            noise(2, 2, 1, sum(self._heads) * width, wide=True),
            noise(3, 2, self._heads[0], width, wide=True),
        )
        cos, sin, gains = noise(4, 2, 1, turned), noise(5, 2, 1, turned), noise(6, 2, width)
        parts = qkv.split([heads * width for heads in self._heads], -1) if len(self._names) == 3 else [qkv]
        layers, o_proj = dict(zip(self._names, map(giving, parts))), giving(result)
        stubs: dict[str, nn.Module] = {**layers, "o_proj": o_proj}
        if self._norms:
            stubs.update(q_norm=Stub(lambda q: q * gains[0] + 1), k_norm=Stub(lambda k: k * gains[1] + 1))
        positions = torch.full((2, 1), _FAR_POSITION, device="cpu")
        if self._own_rotary:
            is_table = self._own_rotary.is_table
            positions = torch.arange(2, device="cpu")[:, None] if is_table else positions
            stubs["rotary_emb"] = Stub(lambda *_, **__: (cos[:, 0], sin[:, 0]) if is_table else (cos, sin))

        calls: list[tuple[Any, ...]] = []

        def attend(*arguments: Any) -> Tensor:
            calls.append(arguments)
            return attended.clone()

        interception, guard = Interception(attend), CaptureGuard([])
        guard.replacements[scaled_dot_product_attention] = interception.sdpa
        caches = frontend.cache_arguments(Past(interception.update, _FAR_POSITION, None, []))
        offered = dict(
            hidden_states=x.clone(),
            attention_mask=None,
            position_ids=positions,
            cache_position=positions[0],
            position_embeddings=(cos, sin),
            **caches,
        )
        arguments = {name: value for name, value in offered.items() if name in self._signature.parameters}
        with frontend.attending(interception), guard:
            returned = with_stubs(self._module, **stubs)(**arguments)

        ((got_q, got_k, got_v, layer, scores, _),) = calls
        q, k, v = qkv.view(2, -1, width).split(self._heads, 1)
        if self._norms:
            q, k = q * gains[0] + 1, k * gains[1] + 1
        rotates = not agree(got_q, q)
        if rotates:
            q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
        is_right = (
            all(stub.got_only(x) for stub in layers.values())
            and all(map(agree, (got_q, got_k, got_v, returned[0]), (q, k, v, result)))
            and o_proj.got_only(attended)
            and all(value is None or value in caches.values() for value in returned[1:])
        )
        return _Proven(layer, scores, rotates, len(returned)) if is_right else None


def fused_attention(
    module: nn.Module, side_by_side: SideBySide, attend: Attend, frontend: Frontend
) -> Callable[..., Any] | None:
    children: dict[str, Any] = module._modules
    names = next((names for names in _INPUT_LAYERS if {*names, "o_proj"} <= children.keys()), None)
    if names is None or not is_on_one_device(module):
        return None
    norms = None
    if children.get("q_norm") is not None and not isinstance(children["q_norm"], nn.Identity):
        q_norm, k_norm = (vars(children.get(name, module)).get("fused") for name in ("q_norm", "k_norm"))
        if not (isinstance(q_norm, FusedNorm) and isinstance(k_norm, FusedNorm)):
            return None
        norms = q_norm.norm, k_norm.norm
        if norms[0][1:] != norms[1][1:] or {len(norm.weight) for norm in norms} != {getattr(module, "head_dim", None)}:
            return None
    fused: FusedAttention | None = outcome_of(lambda: FusedAttention(module, names, norms))
    proven = fused and outcome_of(lambda: fused.prove(frontend))
    return fused.forward_by(proven, side_by_side, attend) if fused and proven else None


def _by_row(table: Tensor, x: Tensor) -> Tensor:
    """[sequences or 1, tokens, n] as a row for each of x's, or one for all."""
    return (table if x.shape[1] == 1 else table.expand(len(x), -1, -1)).flatten(0, 1)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """What the kernel does: element d of the first n turns with element d + n / 2."""
    turned, kept = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
    low, high = turned.chunk(2, -1)
    return torch.cat([turned * cos + torch.cat([-high, low], -1) * sin, kept], -1)
