"""What it takes to run a module's own code on the CPU, with stubs in place of its children."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...graphs.shadow import bare_copy

SideBySide = Callable[[Sequence[nn.Module]], Callable[[Tensor], Tensor]]


class Stub(nn.Module):
    """Answers by a function, and keeps the first argument of each call."""

    def __init__(self, answer: Callable[..., Any]) -> None:
        super().__init__()
        self.answer = answer
        self.inputs: list[Tensor] = []

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.inputs.append(x.clone())
        return self.answer(x, *args, **kwargs)

    def got_only(self, x: Tensor) -> bool:
        return len(self.inputs) == 1 and agree(self.inputs[0].flatten(), x.flatten())


def giving(output: Tensor) -> Stub:
    return Stub(lambda x: output.clone())


def with_stubs(module: nn.Module, **stubs: nn.Module) -> nn.Module:
    """A stub also takes the place of its child under any second name."""
    copy, children = bare_copy(module), module._modules
    replaced = {children[name]: stub for name, stub in stubs.items()}
    copy._modules.update({name: replaced[child] for name, child in children.items() if child in replaced})
    return copy


@functools.lru_cache(maxsize=64)
def noise(seed: int, *shape: int, wide: bool = False) -> Tensor:
    """Not from torch's global generator, which is the user's. `wide` values span from 0.01 to 10,000."""
    generator = torch.Generator().manual_seed(seed)
    values, exponents = (
        draw(shape, generator=generator, device="cpu", dtype=torch.float32) for draw in (torch.randn, torch.rand)
    )
    return values * 10 ** (exponents * 6 - 2) if wide else values


def agree(got: object, want: Tensor) -> bool:
    return isinstance(got, Tensor) and got.shape == want.shape and torch.allclose(got, want, rtol=1e-4, atol=1e-6)


def outcome_of(run: Callable[[], Any]) -> Any:
    """None if the module's code fails on the stubs: it then does more than we know of."""
    try:
        return run()
    except Exception:
        return None


def is_on_one_device(module: nn.Module) -> bool:
    return len({tensor.device for tensor in (*module.parameters(), *module.buffers())}) == 1
