"""The router kernel's entry in the registry."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ...device import GpuInfo
from ..runtime.compiled import CompiledKernel
from ..runtime.options import half_dtypes
from ..runtime.registry import register
from ..runtime.trial import Trial
from .jit import router_kernel
from .launch import Router, Rule, grid_of, router_constexprs, scratch_floats


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    """Qwen3.5's router, and one with every other option."""
    dtype, weight = half_dtypes(gpu)[-1], torch.empty(256, 2048, device="meta")
    rule = Rule(4, True, True, 2.5, 4, 2, True, 1e-6, 0.5, rounds_logits=False, shows_scores=True)
    others = Router(rule, weight[:48, :1408], weight, weight, weight, weight, has_shared=True)
    for router in (Router(Rule(8), weight, shared_gate=weight, has_shared=True), others):
        dtypes = [dtype] * 9 + [torch.int64, torch.float32]
        yield CompiledKernel(router_kernel, dtypes, router_constexprs(router, gpu), router.rule)


@register(router_kernel, _examples)
def _check(trial: Trial) -> None:
    """Rounding may tip a near tie, so the choice is judged by the logits that the kernel has left in scratch."""
    c, dtypes, rule, rows = trial.constexprs, trial.dtypes, trial.variant.subject, 3
    experts, hidden, slots = c["E"], c["HIDDEN"], c["K"] + bool(c["SHARED"])
    shapes = ((rows, hidden), (experts, hidden), (experts,), (hidden,), (experts,), (experts,), (1, hidden))
    sizes = (1, hidden**-0.5, 1, 1 / rule.gain_factor, 0.1, 1, hidden**-0.5)
    x, *own = (trial.normal(*shape, dtype=dtype, scale=size) for shape, dtype, size in zip(shapes, dtypes, sizes))
    shown, weights, ids = (trial.output(rows, n, dtype=dtype) for n, dtype in zip((experts, slots, slots), dtypes[7:]))
    scratch = trial.output(scratch_floats(rows, c), dtype=torch.float32)
    trial.launch(grid_of(rows, c), (x, *own, shown, weights, ids, scratch), (1,))

    used = (c["HAS_BIAS"], c["NORM_EPS"], c["CORRECTED"], c["SCALED"])
    bias, gain, correction, scales = (each.double() if is_used else None for each, is_used in zip(own[1:], used))
    router = Router(rule, own[0].double(), bias, gain, correction, scales)
    logits = scratch.cpu()[32:].view(rows, -1)[:, :experts]
    trial.expect(logits.to(dtypes[0]), router.logits(x.double()))
    wanted = list(router.choose(logits.double()))
    if c["SHARED"]:
        share = (x.double() @ own[5].double().T).sigmoid() if c["SHARED"] == "gated" else torch.ones(rows, 1)
        wanted[1:] = torch.cat([wanted[1], share], 1), torch.cat([wanted[2], torch.full((rows, 1), experts)], 1)
    for got, want in zip((shown.cpu().to(dtypes[0]), weights.cpu().to(dtypes[0]), ids), wanted):
        trial.expect(got, want)
