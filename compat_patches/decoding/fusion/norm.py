"""RMSNorm as one launch, which also does the residual sum before it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...graphs.shadow import bare_copy
from ...kernels.triton.ops.norm import RmsNorm
from ..agreement import ADDITIONS
from .probing import agree, noise, outcome_of


class FusedNorm:
    def __init__(self, norm: RmsNorm, own_forward: Callable[..., Any], residuals: Residuals) -> None:
        self.norm, self._own_forward, self._residuals = norm, own_forward, residuals

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not self.takes(args[0]):
            return self._own_forward(*args, **kwargs)
        ready = self._residuals.norm_of(args[0], self)
        return self.norm(args[0]) if ready is None else ready

    def takes(self, x: Tensor) -> bool:
        weight = self.norm.weight
        return (x.shape[-1:], x.dtype, x.device) == (weight.shape, weight.dtype, weight.device)


class _Sum(NamedTuple):
    number: int  # among the step's sums
    total: Tensor
    version: int
    normed: Tensor | None


class Residuals(TorchFunctionMode):
    """Learns in the warm-up which sums go straight into a norm, and in the capture has that norm's kernel do them.

    The layer's own code decides what is added to what, so a scaled residual or an extra norm needs no special case.
    """

    def __init__(self) -> None:
        super().__init__()
        self._norm_after: dict[int, FusedNorm] = {}
        self._last: _Sum | None = None

    def __enter__(self) -> Any:
        self._last = None
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in ADDITIONS or kwargs or len(args) != 2 or not _are_alike(*args):
            return func(*args, **kwargs or {})
        number = self._last.number + 1 if self._last else 0
        fused = self._norm_after.get(number)
        total, normed = fused.norm.of_sum(*args) if fused and fused.takes(args[0]) else (func(*args), None)
        self._last = _Sum(number, total, total._version, normed)
        return total

    def norm_of(self, x: Tensor, fused: FusedNorm) -> Tensor | None:
        """The norm's output, if it has been computed with the sum that gave x."""
        last = self._last
        if last is None or last.total is not x or last.version != x._version:
            return None
        return last.normed if self._norm_after.setdefault(last.number, fused) is fused else None


def fused_norm(module: nn.Module, residuals: Residuals) -> FusedNorm | None:
    weight, eps = module._parameters.get("weight"), eps_of(module)
    if weight is None or eps is None or weight.dim() != 1 or module._modules:
        return None
    probe, gain = bare_copy(module), noise(0, len(weight))
    probe._parameters = {**module._parameters, "weight": gain}  # type: ignore[dict-item]
    x, unit = _sample(len(weight), eps)
    got = outcome_of(lambda: probe(x.clone()))
    offset = next((offset for offset in (0.0, 1.0) if agree(got, unit * (offset + gain))), None)
    return None if offset is None else FusedNorm(RmsNorm(weight, eps, offset), module.forward, residuals)


def fused_norm_of(shadow: nn.Module) -> FusedNorm:
    if not isinstance(fused := vars(shadow).get("fused"), FusedNorm):
        raise ValueError(f"{type(shadow).__name__} is no RMSNorm")
    return fused


def is_unit_norm(module: nn.Module, width: int, eps: float) -> bool:
    """Whether it is RMSNorm without a weight."""
    x, unit = _sample(width, eps)
    return not module.state_dict() and agree(outcome_of(lambda: bare_copy(module)(x.clone())), unit)


def eps_of(module: nn.Module) -> float | None:
    values = (getattr(module, name, None) for name in ("variance_epsilon", "eps"))
    return next((value for value in values if isinstance(value, float)), None)


def _sample(width: int, eps: float) -> tuple[Tensor, Tensor]:
    """Inputs and their norm. In the first row eps outweighs the values."""
    x = noise(1, 2, 1, width) * torch.tensor([eps**0.5, 1e4], device="cpu", dtype=torch.float32)[:, None, None]
    return x, x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _are_alike(a: object, b: object) -> bool:
    return (
        isinstance(a, Tensor) and isinstance(b, Tensor) and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    )
