"""A shared expert as one more of the routed ones, which every token chooses. It then takes no launch of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...layers.binding import BINDING
from ...layers.experts import Experts, GatedExpert
from ...layers.moe import ExpertsBinding, grouped_runner
from .mlp import proven_activation
from .probing import Stub, agree, child_name, giving, noise, outcome_of, with_stubs
from .router import FusedRouter

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def fused_shared_expert(module: Any, kept: list[object]) -> Callable[..., Any] | None:
    """`kept` gets what must live as long as the graph."""
    shared_name, experts = child_name(module, "shared_expert", "shared_experts"), module._modules.get("experts")
    routers = {name: vars(child).get("fused") for name, child in module.named_children()} if shared_name else {}
    routers = {name: fused for name, fused in routers.items() if isinstance(fused, FusedRouter)}
    if shared_name is None or len(routers) != 1 or type(experts) is not Experts or not vars(experts).get(BINDING):
        return None
    (fused,), shared, gate = routers.values(), getattr(module, shared_name), module._modules.get("shared_expert_gate")
    if gate and (
        type(gate) is not nn.Linear or gate.bias is not None or gate.weight.dtype != fused.router.weight.dtype
    ):
        return None
    if not outcome_of(lambda: _is_proven(module, next(iter(routers)), shared_name, fused)):
        return None
    alone = GatedExpert({name: getattr(shared, name) for name in _PROJECTIONS}, nn.SiLU())
    joined, routed = ExpertsBinding(nn.ModuleList([alone]), None), vars(experts)[BINDING]
    if not joined.put_behind(routed):
        return None
    kept.append(joined)
    router = fused._replace(router=fused.router._replace(has_shared=True, shared_gate=gate and gate.weight))
    own_forward, top_k = module.forward, fused.router.rule.top_k

    def forward(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not router.takes(args[0]):
            return own_forward(*args, **kwargs)
        x = args[0].reshape(-1, args[0].shape[-1])
        is_current = grouped_runner(experts, x, top_k, []) and vars(experts)[BINDING] is routed
        if not (run := is_current and joined.runner(x, top_k + 1, [], False)):
            return own_forward(*args, **kwargs)
        _, topk_weights, topk_ids = router.route(x)
        return run(x, topk_ids, topk_weights).view(args[0].shape)

    return forward


def _is_proven(module: Any, router_name: str, shared_name: str, fused: FusedRouter) -> bool:
    (experts, hidden), top_k = fused.router.weight.shape, fused.router.rule.top_k
    x, of_routed, of_shared = (noise(seed, 2, 1, hidden, wide=True) for seed in range(3))
    routing = (noise(3, 2, experts), noise(4, 2, top_k), torch.arange(2 * top_k, device="cpu").view(2, -1) % experts)

    def run_experts(_: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        assert torch.equal(topk_ids, routing[2]) and agree(topk_weights, routing[1])
        return of_routed[:, 0].clone()

    stubs = {
        router_name: Stub(lambda _: tuple(routing[place].clone() for place in fused.places)),
        "experts": Stub(run_experts),
        shared_name: Stub(lambda own: of_shared.view(own.shape).clone()),
    }
    if "shared_expert_gate" in module._modules:
        stubs["shared_expert_gate"] = giving(noise(5, 2, 1))
    share = noise(5, 2, 1).sigmoid()[..., None] if "shared_expert_gate" in stubs else 1
    return (
        agree(with_stubs(module, **stubs)(x.clone()), of_routed + share * of_shared)
        and all(stub.got_only(x) for stub in stubs.values())
        and proven_activation(getattr(module, shared_name), _PROJECTIONS[:2]) == "silu"
    )
