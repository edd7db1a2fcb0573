"""What it takes to run a module's own code on the CPU, with stubs in place of its children."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...graphs.model_state import plain_settings
from ...graphs.shadow import TORCHS_OWN, bare_copy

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

    def got_only(self, x: Tensor, sums: bool = False) -> bool:
        return len(self.inputs) == 1 and agree(self.inputs[0].flatten(), x.flatten(), sums)


def giving(output: Tensor) -> Stub:
    return Stub(lambda x: output.clone())


def with_stubs(module: nn.Module, **stubs: nn.Module) -> nn.Module:
    """A stub also takes the place of its child under any second name."""
    copy, children = bare_copy(module), module._modules
    replaced = {children[name]: stub for name, stub in stubs.items()}
    copy._modules.update({name: replaced[child] for name, child in children.items() if child in replaced})
    return copy


def with_noise(module: nn.Module, dtype: torch.dtype = torch.float32, /, **stubs: nn.Module) -> nn.Module:
    """Like `with_stubs`, and every tensor outside the stubs is noise on the CPU."""
    copy = with_stubs(module, **stubs)
    for table in ("_parameters", "_buffers"):
        tensors = {name: each for name, each in vars(copy)[table].items() if each is not None}
        made_up = {name: noise(sum(name.encode()), *each.shape).to(dtype, copy=True) for name, each in tensors.items()}
        vars(copy)[table] = {**vars(copy)[table], **made_up}
    others = {name: child for name, child in copy.named_children() if child not in stubs.values()}
    copy._modules.update({name: with_noise(child, dtype) for name, child in others.items()})
    return copy


def features(layer: Any, end: str) -> int:
    """Of a linear layer's "in" or "out" end. auto-gptq spells them without the underscore."""
    return int(getattr(layer, f"{end}_features", None) or getattr(layer, f"{end}features"))


def child_name(module: nn.Module, *names: str) -> str | None:
    """The first under which the module has a child that does something."""
    return next((name for name in names if not isinstance(module._modules.get(name), (type(None), nn.Identity))), None)


@functools.lru_cache(maxsize=64)
def noise(seed: int, *shape: int, wide: bool = False) -> Tensor:
    """Not from torch's global generator, which is the user's. `wide` values span from 0.01 to 10,000."""
    generator = torch.Generator().manual_seed(seed)
    values, exponents = (
        draw(shape, generator=generator, device="cpu", dtype=torch.float32) for draw in (torch.randn, torch.rand)
    )
    return values * 10 ** (exponents * 6 - 2) if wide else values


def agree(got: object, want: Tensor, sums: bool = False) -> bool:
    """The terms of `sums` may cancel, so a small one may be off by more than its own rounding."""
    if not isinstance(got, Tensor) or got.shape != want.shape:
        return False
    return torch.allclose(got, want, rtol=1e-4, atol=1e-4 * float(want.abs().mean()) if sums else 1e-6)


def outcome_of(run: Callable[[], Any]) -> Any:
    """None if the module's code fails on the stubs: it then does more than we know of."""
    try:
        return run()
    except Exception:
        return None


class Proofs:
    """Outcomes of the slower probes. Modules that differ only in their values and their layer's number share one."""

    def __init__(self) -> None:
        self._outcomes: dict[str, Any] = {}

    def of(self, module: nn.Module, prove: Callable[[], Any]) -> Any:
        if (likeness := repr(list(map(_likeness, module.modules())))) not in self._outcomes:
            self._outcomes[likeness] = outcome_of(prove)
        return self._outcomes[likeness]


def _likeness(module: nn.Module) -> list[object]:
    if isinstance(module, nn.Linear):
        return [type(module), module.in_features, module.out_features, module.bias is None]
    settings, tensors = plain_settings(module), {**module._parameters, **module._buffers}
    others = vars(module).keys() - settings.keys() - TORCHS_OWN - {"forward", "fused"}
    forms = [(name, each.shape, each.dtype) for name, each in tensors.items() if each is not None]
    return [type(module), {**settings, "layer_idx": None}, [id(vars(module)[name]) for name in sorted(others)], forms]


def is_on_one_device(module: nn.Module) -> bool:
    return len({tensor.device for tensor in (*module.parameters(), *module.buffers())}) == 1
