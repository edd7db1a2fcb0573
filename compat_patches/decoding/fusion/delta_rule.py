"""A gated delta layer in three launches: its projections; the convolution, the rule and the norm; then the output.

A step of several tokens takes more launches, and keeps its padding out of the states.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.triton.delta_rule.chunks import WIDEST_KEY
from ...kernels.triton.delta_rule.prompt import take_tokens
from ...kernels.triton.delta_rule.step import LARGEST_STATE, DeltaLayer, Heads, States
from ...kernels.triton.runtime.memory import is_readable
from ..frontend import Frontend
from ..recurrence import Padding
from .norm import eps_of
from .probing import Proofs, SideBySide, agree, giving, is_on_one_device, noise, with_noise

_INPUT_LAYERS = (("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), ("in_proj_qkvz", "in_proj_ba"))


def input_layers(module: nn.Module) -> tuple[str, ...] | None:
    """Their names, if it looks like a gated delta layer."""
    return next((names for names in _INPUT_LAYERS if {*names, "out_proj"} <= module._modules.keys()), None)


def fused_delta_rule(
    module: Any, side_by_side: SideBySide, frontend: Frontend, proofs: Proofs, padding_now: Callable[[], Padding | None]
) -> Callable[..., Any] | None:
    names = input_layers(module)
    if (
        names is None
        or not is_on_one_device(module)
        or not proofs.of(module, lambda: _is_proven(module, names, frontend))
    ):
        return None
    layer, own_forward = _layer_of(module, names), module.forward
    layers = [getattr(module, name) for name in names]
    # Quantizers often leave the narrow layers for b and a dense. The kernel then does their work.
    narrow = layers[len(layers) // 2 :]
    are_dense = all(type(each) is nn.Linear and each.bias is None for each in narrow)
    project = side_by_side(layers[: len(layers) // 2])
    to_gates, weights = side_by_side(narrow), [each.weight for each in narrow] if are_dense else []

    def forward(*args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else kwargs.get("hidden_states")
        states = frontend.recurrent_states(kwargs, module.layer_idx)
        is_step = isinstance(x, Tensor) and x.dim() == 3 and kwargs.get("attention_mask") is None
        if args[1:] or not is_step or states is None or not _fit(states, layer, x) or torch.is_autocast_enabled():
            return own_forward(*args, **kwargs)
        if x.shape[1] == 1:
            gates = x if weights else to_gates(x)
            return module.out_proj(layer.step(project(x)[:, 0], gates[:, 0], weights, states)[:, None])
        padding = padding_now()
        if padding is None or padding.is_visible.shape != x.shape[:2] or layer.heads.key_width > WIDEST_KEY:
            return own_forward(*args, **kwargs)
        padding.heeded_by.update(map(id, states))
        x = torch.where(padding.is_visible[..., None], x, 0)
        out = module.norm(*take_tokens(layer, project(x), to_gates(x), states, padding.tokens))
        return module.out_proj(out.view(*x.shape[:2], -1))

    return forward


def _layer_of(module: Any, names: tuple[str, ...]) -> DeltaLayer:
    heads = Heads(
        module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim, by_group=len(names) == 2
    )
    taps, norm = module.conv1d.weight[:, 0], module.norm
    return DeltaLayer(heads, taps, module.A_log, module.dt_bias, norm.weight, eps_of(norm) or 0.0)


def _shapes(layer: DeltaLayer, sequences: int) -> tuple[tuple[int, ...], ...]:
    heads = layer.heads
    return (sequences, *layer.taps.shape), (sequences, heads.values, heads.key_width, heads.value_width)


def _fit(states: States, layer: DeltaLayer, x: Tensor) -> bool:
    """The kernel writes into them, and trusts their sizes."""
    are_usable = all(each is None or (is_readable(each) and each.device == x.device) for each in states)
    return (
        are_usable
        and states.window.dtype is x.dtype
        and (states.window.shape, states.memory.shape) == _shapes(layer, len(x))
    )


def _is_proven(module: Any, names: tuple[str, ...], frontend: Frontend) -> bool:
    sizes = [getattr(module, name).out_features for name in names]
    x, projected, result = noise(0, 1, 1, 64, wide=True), noise(1, 1, 1, sum(sizes)) * 8, noise(2, 1, 1, 64, wide=True)
    stubs, output = dict(zip(names, map(giving, projected.split(sizes, -1)))), giving(result)
    probe: Any = with_noise(module, **stubs, out_proj=output)
    layer = _layer_of(probe, names)
    if layer.heads.key_width * layer.heads.value_width > LARGEST_STATE or layer.heads.value_width % 8:
        return False
    window, memory = (noise(3 + n, *shape) for n, shape in enumerate(_shapes(layer, 1)))
    arguments = frontend.recurrent_arguments(probe, window, memory)
    states = frontend.recurrent_states(arguments, module.layer_idx)
    assert states is not None
    count = None if states.tokens is None else states.tokens + 1
    got = probe(hidden_states=x.clone(), **arguments)
    gated, *wanted = layer.reference(projected[:, 0], window, memory)
    return (
        agree(got, result)
        and all(stub.got_only(x) for stub in stubs.values())
        and output.got_only(gated, sums=True)
        and all(agree(own, want, sums=True) for own, want in zip(states, wanted))
        and (count is None or torch.equal(states.tokens, count))  # type: ignore[arg-type]
    )
