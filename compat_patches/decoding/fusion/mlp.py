"""down(activation(gate(x)) * up(x)) in three launches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...kernels.triton.ops.activation import gated_activation
from ...kernels.triton.runtime.memory import readable
from .probing import SideBySide, agree, giving, is_on_one_device, noise, outcome_of, with_stubs

_INPUT_LAYERS = (("gate_proj", "up_proj"), ("gate_up_proj",))
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu_tanh": functools.partial(nn.functional.gelu, approximate="tanh"),
}


def fused_mlp(module: nn.Module, side_by_side: SideBySide) -> Callable[..., Any] | None:
    children = module._modules
    names = next((names for names in _INPUT_LAYERS if {*names, "down_proj"} <= children.keys()), None)
    activation = names and is_on_one_device(module) and proven_activation(module, names)
    if not names or not activation:
        return None
    gate_up, down = side_by_side([getattr(module, name) for name in names]), module.get_submodule("down_proj")
    own_forward = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return own_forward(*args, **kwargs)
        both = readable(gate_up(args[0]))
        return down(gated_activation(activation, both.shape[-1] // 2, both.dtype, both.device)(both))

    return forward


def proven_activation(module: nn.Module, names: tuple[str, ...]) -> str | None:
    x, both, result = noise(0, 2, 1, 64, wide=True), noise(1, 2, 1, 512, wide=True), noise(2, 2, 1, 64, wide=True)
    stubs, down = dict(zip(names, map(giving, both.chunk(len(names), -1)))), giving(result)
    got = outcome_of(lambda: with_stubs(module, **stubs, down_proj=down)(x.clone()))
    if not agree(got, result) or not all(stub.got_only(x) for stub in stubs.values()):
        return None
    gate, up = both.chunk(2, -1)
    return next((name for name, function in _ACTIVATIONS.items() if down.got_only(function(gate) * up)), None)
