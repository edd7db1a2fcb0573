"""An attention layer in three launches: q, k and v; then their norms, the rotation and attention; then the output."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.triton.attention import Prologue
from ...kernels.triton.ops.norm import RmsNorm
from ..attention import Attend, repeats
from ..frontend import Frontend
from .attention_probe import Call, Seen, Tables, fused_forward, observe, tables_for, temperature_of
from .norm import fused_norm_of, is_unit_norm
from .probing import SideBySide, Stub, agree, child_name, features, giving, is_on_one_device, noise, outcome_of

_INPUT_LAYERS = (
    ("q_proj", "k_proj", "v_proj", "gate_proj"),
    ("q_proj", "k_proj", "v_proj"),
    ("q_proj", "k_proj"),  # whose keys serve as values too
    ("qkv_proj",),
)
_OUTPUT_LAYERS = ("o_proj", "out_proj", "dense")


class FusedAttention:
    """It raises for a layer whose parts do not fit together as it expects."""

    def __init__(self, module: Any, names: tuple[str, ...], output: str) -> None:
        self._module, self._names, self._output, self._width = module, names, output, module.head_dim
        self._sizes = [features(getattr(module, name), "out") for name in names]
        self._heads = features(getattr(module, output), "in") // self._width
        rope = getattr(module.config, "rope_parameters", None) or {}
        share = rope.get("partial_rotary_factor") or getattr(module.config, "partial_rotary_factor", None) or 1
        self._turned = int(self._width * share)
        self._norm_names = [child_name(module, f"{each}_norm", f"{each}_layernorm") for each in "qkv"]
        self._norms = [fused_norm_of(getattr(module, name)) for name in self._norm_names[:2] if name]
        self._in_kernel: tuple[RmsNorm, RmsNorm] | None = None
        if self._norms:
            q_norm, k_norm = (each.norm for each in self._norms)
            if q_norm[1:] == k_norm[1:] and len(q_norm.weight) == len(k_norm.weight) == self._width:
                self._in_kernel = q_norm, k_norm
        if (name := self._norm_names[2]) and not (
            self._in_kernel and is_unit_norm(getattr(module, name), self._width, q_norm.eps)
        ):
            raise ValueError("its values have a norm unlike that of its keys")

    def _split(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """[rows, columns] as q, k, v and the gate, each [rows, heads, width]."""
        heads, width = self._heads, self._width
        if len(self._sizes) == 1:
            both = projected.shape[1] - heads * width
            parts = projected.split([heads * width, both // 2, both // 2], 1)
        else:
            parts = projected.split(self._sizes, 1)
        q, k, *others = (part.view(len(part), -1, width) for part in parts)
        v, gate = others[0] if others else k, others[1] if others[1:] else None
        if q.shape[1] == 2 * heads:  # each head's query, and then its gate
            q, gate = q[:, ::2], q[:, 1::2]
        return q, k, v, gate

    def _before_kernel(self, x: Tensor, norm: Callable[[Tensor], Tensor], size: int) -> Tensor:
        """A norm that the kernel cannot do, such as one over all heads together."""
        return norm(x.reshape(len(x), -1, size)).view(x.shape)

    def fused(self, side_by_side: SideBySide, attend: Attend, frontend: Frontend) -> Callable[..., Any] | None:
        attempts = (outcome_of(functools.partial(self._prove, each, frontend)) for each in tables_for(self._turned))
        if (proven := next(filter(None, attempts), None)) is None:
            return None
        seen, tables, prologue = proven
        project = side_by_side([getattr(self._module, name) for name in self._names])

        def compute(call: Call) -> Tensor:
            q, k, v, gate = self._split(project(call.x).flatten(0, 1))
            if self._norms and not self._in_kernel:
                q, k = (self._before_kernel(x, own, len(own.norm.weight)) for x, own in zip((q, k), self._norms))
            own = prologue._replace(rotary=call.rotary, temperature=call.temperature, gate=gate)
            attended = attend(q, k, v, seen.layer, seen.scores, own)
            return getattr(self._module, self._output)(attended.view(*call.x.shape[:2], -1))  # type: ignore[no-any-return]

        return fused_forward(self._module, seen, tables, compute)

    def _prove(self, tables: Tables, frontend: Frontend) -> tuple[Seen, Tables | None, Prologue] | None:
        module, width = self._module, self._width
        x, result = noise(0, 2, 1, module.config.hidden_size, wide=True), noise(1, 2, 1, 64, wide=True)
        projected, attended = noise(2, 2, 1, sum(self._sizes), wide=True), noise(3, 2, self._heads, width, wide=True)
        layers, output = dict(zip(self._names, map(giving, projected.split(self._sizes, -1)))), giving(result)
        sizes = [len(each.norm.weight) for each in self._norms] + [width]
        norms = {name: _stub_norm(6 + n, size) for n, (name, size) in enumerate(zip(self._norm_names, sizes)) if name}
        seen = observe(module, {**layers, **norms, self._output: output}, x, attended, tables, frontend)

        *qkv, gate = self._split(projected[:, 0])
        q, k, v = (
            self._before_kernel(each, norms[name].answer, size) if name else each
            for each, name, size in zip(qkv, self._norm_names, (*sizes, width, width))
        )
        rotation = None
        if not agree(seen.stored[0], k):
            if (rotation := tables.rotation_from(k, seen.stored[0])) is None:
                return None
            q = rotation(q, tables.cos, tables.sin)
        if temperature := temperature_of(module):
            q = q * temperature.factors().float()[:, None, None]
        is_right = (
            all(stub.got_only(x) for stub in layers.values())
            and tables.agree(seen.query, q)
            and all(map(agree, (seen.stored[1], seen.output), (v, result)))
            and all(map(repeats, (seen.key, seen.value), seen.stored))
            and output.got_only(attended if gate is None else attended * gate.sigmoid())
        )
        prologue = Prologue(self._in_kernel, norms_values=bool(self._norm_names[2]))
        if rotation:
            prologue = prologue._replace(rotation=rotation)
        return (seen, tables if rotation else None, prologue) if is_right else None


def fused_attention(
    module: nn.Module, side_by_side: SideBySide, attend: Attend, frontend: Frontend
) -> Callable[..., Any] | None:
    names = next((names for names in _INPUT_LAYERS if all(child_name(module, name) for name in names)), None)
    if names is None or not (output := child_name(module, *_OUTPUT_LAYERS)) or not is_on_one_device(module):
        return None
    fused: FusedAttention | None = outcome_of(lambda: FusedAttention(module, names, output))
    return fused.fused(side_by_side, attend, frontend) if fused else None


def _stub_norm(seed: int, size: int) -> Stub:
    """Like a norm, it mixes the elements of its last axis, and cannot swap places with a rotation."""
    gain = noise(seed, size)
    return Stub(lambda x: x * gain + torch.roll(x, 1, -1))
