"""PEFT's LoRA layer as its base layer and two small launches, where PEFT's own code takes six."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.triton.ops.lora import Adapter, add_adapters, can_add
from .probing import Stub, agree, giving, is_on_one_device, noise, outcome_of, with_stubs


class FusedLora(NamedTuple):
    base: Any
    adapter: Adapter | None  # None while the adapters are switched off
    own_forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return self.own_forward(*args, **kwargs)
        return with_adapters(self.base, [self.adapter], [self.base.out_features], self.own_forward)(*args)


def base_and_adapter(layer: nn.Module) -> tuple[Any, Adapter | None]:
    fused = vars(layer).get("fused")
    return (fused.base, fused.adapter) if isinstance(fused, FusedLora) else (layer, None)


def with_adapters(
    bases: Callable[[Tensor], Tensor],
    adapters: Sequence[Adapter | None],
    widths: Sequence[int],
    otherwise: Callable[[Tensor], Tensor],
) -> Callable[[Tensor], Tensor]:
    """`bases` gives the outputs of layers of these widths, side by side. Each layer has an adapter or None."""
    placed = [each._replace(first_column=at) for each, at in zip(adapters, accumulate([0, *widths])) if each]

    def forward(x: Tensor) -> Tensor:
        return add_adapters(x, bases(x), placed) if can_add(placed, x.numel() // x.shape[-1]) else otherwise(x)

    return forward if placed else bases


def fused_lora(module: Any) -> FusedLora | None:
    children = module._modules
    if not ({"base_layer", "lora_A", "lora_B"} <= children.keys() and is_on_one_device(module)):
        return None
    base = children["base_layer"]
    is_linear = hasattr(type(base), "packed_weight") or type(base) is nn.Linear
    names = outcome_of(lambda: _proven_adapters(module)) if is_linear and hasattr(base, "out_features") else None
    if names is None or len(names) > 1 or not all(isinstance(module.scaling[name], Real) for name in names):
        return None
    weights = [(module.lora_A[name].weight, module.lora_B[name].weight, float(module.scaling[name])) for name in names]
    adapters = [Adapter(a, b, a.new_full((1,), scale, dtype=torch.float32)) for a, b, scale in weights]
    return FusedLora(base, next(iter(adapters), None), module.forward)


def _proven_adapters(module: Any) -> list[str] | None:
    """The names of the adapters that the layer runs, if its output is base(x) + scaling * B(A(x)) for just those."""
    x, low, update, result = (noise(seed, 2, 1, 64) for seed in range(4))
    base, down, up = giving(result), _stubs_for(module.lora_A, low), _stubs_for(module.lora_B, update)
    got = with_stubs(module, base_layer=base, lora_A=nn.ModuleDict(down), lora_B=nn.ModuleDict(up))(x.clone())
    names = [name for name, stub in down.items() if stub.inputs]
    layers = [table[name] for name in names for table in (module.lora_A, module.lora_B)]
    is_right = (
        all(type(layer) is nn.Linear and layer.bias is None for layer in layers)
        and all(down[name].got_only(x) and up[name].got_only(low) for name in names)
        and base.got_only(x)
        and agree(got, result + sum(module.scaling[name] for name in names) * update)
    )
    return names if is_right else None


def _stubs_for(layers: nn.ModuleDict, output: Tensor) -> dict[str, Stub]:
    stubs = {name: giving(output) for name in layers}
    for stub in stubs.values():
        stub.weight = torch.empty(0, dtype=torch.float32, device="cpu")  # PEFT asks it for its dtype
    return stubs
