"""A router's tensors and rule, its launch, and the same in plain torch."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..runtime.compiled import CompiledKernel
from ..runtime.launcher import device_for
from ..runtime.memory import readable
from ..runtime.options import launch_options, power_of_two
from .jit import router_kernel

MOST_ROWS, MOST_EXPERTS = 64, 1024


class Rule(NamedTuple):
    """How logits become a choice."""

    top_k: int
    sigmoid: bool = False
    normalizes: bool = True
    factor: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    by_two: bool = False
    norm_eps: float = 0.0  # of a norm ahead of the product, if there is a `gain`
    gain_factor: float = 1.0
    rounds_logits: bool = True  # to the dtype of x
    shows_scores: bool = False  # in place of the logits


class Router(NamedTuple):
    rule: Rule
    weight: Tensor  # [experts, hidden]
    bias: Tensor | None = None
    gain: Tensor | None = None
    correction: Tensor | None = None
    scales: Tensor | None = None
    shared_gate: Tensor | None = None  # [1, hidden], in the dtype of `weight`
    has_shared: bool = False

    def __call__(
        self, x: Tensor, shown_dtype: torch.dtype, weights_dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The logits or scores, `topk_weights` and `topk_ids`, for [rows, hidden] inputs."""
        device, rows, slots = device_for(x.device), len(x), self.rule.top_k + self.has_shared
        constants, dtypes = router_constexprs(self, device.gpu), (shown_dtype, weights_dtype, torch.int64)
        shown, weights, ids = (
            x.new_empty(rows, n, dtype=own) for n, own in zip((len(self.weight), slots, slots), dtypes)
        )
        inputs = (readable(self.weight if each is None else each) for each in (x, *self[1:7]))
        tensors = (*inputs, shown, weights, ids, device.scratch(x, scratch_floats(rows, constants)))
        kernel = device.shared(CompiledKernel(router_kernel, [each.dtype for each in tensors], constants, self.rule))
        device.launch(kernel, grid_of(rows, constants), tensors, (device.hands_over_early,))
        return shown, weights, ids

    def logits(self, x: Tensor) -> Tensor:
        """This and `choose` are the same in plain torch, without the shared expert."""
        if self.gain is not None:
            x = x * (x.square().mean(-1, keepdim=True) + self.rule.norm_eps).rsqrt() * self.gain * self.rule.gain_factor
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rule = self.rule
        scores = logits.sigmoid() if rule.sigmoid else logits.softmax(-1)
        merits = scores if self.correction is None else scores + self.correction
        if rule.groups > 1:
            grouped = merits.view(len(merits), rule.groups, -1)
            best = grouped.topk(1 + rule.by_two).values.sum(-1).sort(descending=True, stable=True).indices
            is_closed = torch.ones_like(best, dtype=torch.bool).scatter(1, best[:, : rule.kept_groups], False)
            merits = grouped.masked_fill(is_closed[..., None], -torch.inf).flatten(1)
        ids = merits.sort(descending=True, stable=True).indices[:, : rule.top_k]
        weights = scores.gather(1, ids)
        weights = weights * rule.factor / (weights.sum(-1, keepdim=True) if rule.normalizes else 1)
        return (
            scores if rule.shows_scores else logits,
            weights if self.scales is None else weights * self.scales[ids],
            ids,
        )


def grid_of(rows: int, c: dict[str, Any]) -> tuple[int, int, int]:
    return rows, 1, ceil_div(c["E"], c["BLOCK_E"]) + (c["SHARED"] == "gated")


def scratch_floats(rows: int, c: dict[str, Any]) -> int:
    return ceil_div(rows, 16) * 32 + rows * 2 * int(c["ALL_E"])


def router_constexprs(router: Router, gpu: GpuInfo) -> dict[str, Any]:
    """One warp finds a maximum without shared memory. A counter takes up to 255 programs."""
    rule, (experts, hidden) = router.rule, router.weight.shape
    block_e = power_of_two(ceil_div(experts, 4 if gpu.interpreted else 128))
    shared = "gated" if router.shared_gate is not None else "plain" if router.has_shared else ""
    return {
        "HIDDEN": hidden,
        "E": experts,
        "K": rule.top_k,
        "HAS_BIAS": router.bias is not None,
        "NORM_EPS": rule.norm_eps,
        "GAIN_FACTOR": rule.gain_factor,
        "ROUNDS": rule.rounds_logits,
        "SIGMOID": rule.sigmoid,
        "CORRECTED": router.correction is not None,
        "GROUPS": rule.groups,
        "KEPT": rule.kept_groups,
        "BY_TWO": rule.by_two,
        "NORMALIZES": rule.normalizes,
        "FACTOR": rule.factor,
        "SCALED": router.scales is not None,
        "SHARED": shared,
        "SHOWS_SCORES": rule.shows_scores,
        "BLOCK_E": block_e,
        "BLOCK_X": min(power_of_two(hidden), 4096 // max(block_e, 2)),
        "ALL_E": max(power_of_two(experts), 2),
        **launch_options(1, gpu.has_pdl),
    }
