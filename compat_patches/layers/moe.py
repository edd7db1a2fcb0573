"""The binding of a list of experts to the grouped kernel, for as long as the kernel computes what they would.

The experts stay ordinary modules, and the kernel reads their tensors through tables of addresses. So every call checks
that they are as they were. An expert takes part if its class is ours, or a patch has given that very class
`projection_names` (gate, up, down, or the last two), and a layer likewise by `packed_weight()`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.messages import note
from ..engine.settings import active
from ..formats import PackedWeight
from ..kernels import LinearKernel, WeightSpec, choose_kernel, triton
from ..kernels.device import gpu_info
from ..kernels.triton.matmul.weight_table import NotGroupable, WeightTable, weight_tables
from ..torch_internals import is_in_functorch, without_function_modes
from .binding import BINDING, Transient, WeakWeight, weight_on_our_kernels
from .expert_gradients import FrozenExperts
from .experts_watch import ExpertsWatch
from .gates import fused_gate, gate_of
from .known_code import has_global_hooks, only_computes, runs_own_code
from .snapshot import is_borrowed
from .tracing import is_capturing, is_eager

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]  # of (x, topk_ids, topk_weights)
Tables = tuple[WeightTable, ...]  # of one product


class ExpertsBinding(Transient):
    def __init__(self, experts: nn.Module, previous: ExpertsBinding | None) -> None:
        # A graph holds only a table's address, and we cannot tell when it dies. So these last as long as the block.
        self._captured: list[object] = previous._captured if previous else []
        self._dense_kernels: dict[tuple[torch.dtype, str], list[list[LinearKernel]]] = {}  # for a backward pass
        self._tables: tuple[Tables, Tables] | str
        try:
            weights = _weights_of(experts)
            self._gate, self._tables = gate_of(experts), _tables(weights)
            self._weights = [list(map(WeakWeight, own)) for own in weights]
        except NotGroupable as reason:
            self._tables = str(reason)
        # Last, since asking a layer for its weight may change that weight's form.
        self.watch = ExpertsWatch(experts, has_outline=not self.obstacle)

    @property
    def obstacle(self) -> str | None:
        """What keeps these experts off the kernel, whatever their input."""
        return self._tables if isinstance(self._tables, str) else None

    def put_behind(self, others: ExpertsBinding) -> bool:
        """From now on it runs those experts too, and its own after them. False unless all are of one kind."""
        if isinstance(self._tables, str) or isinstance(others._tables, str):
            return False
        theirs, own = ([table for product in each for table in product] for each in (others._tables, self._tables))
        is_alike = [table.parts for table in theirs] == [table.parts for table in own]
        if len(own) != 2 or not is_alike or self._fastest_gate != others._fastest_gate:
            return False
        gate_up, down = map(WeightTable.followed_by, theirs, own)
        self._tables, self._weights = ((gate_up,), (down,)), others._weights + self._weights
        return True

    def runner(self, x: Tensor, top_k: int, router_tensors: Iterable[Tensor], may_train: bool) -> RunExperts | None:
        found = self._runner_or_reason(x, top_k, router_tensors, may_train)
        if isinstance(found, str):
            note("experts", f"a block of experts ran as a Python loop, because {found}")
            return None
        return found

    def _runner_or_reason(
        self, x: Tensor, top_k: int, router_tensors: Iterable[Tensor], may_train: bool
    ) -> RunExperts | str:
        if isinstance(self._tables, str):
            return self._tables
        if has_global_hooks():
            return "torch has a hook for all modules"
        is_training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in chain([x], router_tensors))
        if is_training and (not may_train or is_in_functorch()):
            return "a gradient is needed"
        if x.dtype not in (torch.float16, torch.bfloat16):
            return f"its input is {x.dtype}"
        gate_up, down = self._tables
        for table in (*gate_up, *down):
            if obstacle := triton.obstacle(table.parts[0], x.dtype, active.kernels):
                return obstacle
        gate = gate_up[0].parts[0]
        if (x.device, x.shape[-1]) != (gate.device, gate.layout.in_features):
            return "its input does not fit its weights"
        first, second = (tuple(table.parts for table in tables) for tables in self._tables)
        kernel = triton.moe_kernel(first, second, down[0].experts, x.dtype)
        if isinstance(kernel, str):
            return kernel
        if is_capturing(x):
            if not any(tables is self._tables for tables in self._captured):
                self._captured.append(self._tables)
        elif kernel.loop_is_faster(x.numel() // x.shape[-1], top_k):
            return "that is faster for so many tokens"
        run = functools.partial(kernel.run, gate_up, down, self._fastest_gate)
        return self._with_gradients(run, x.dtype) if is_training else run

    @functools.cached_property
    def _fastest_gate(self) -> Any:
        with without_function_modes():  # its trial on the CPU is no part of the call that happens to come first
            return fused_gate(self._gate, is_gated=len(self._weights[0]) == 3) or self._gate

    def _with_gradients(self, run: RunExperts, dtype: torch.dtype) -> RunExperts | str:
        weights = [[weight() for weight in own] for own in self._weights]
        if any(weight.bias is not None and weight.bias.requires_grad for weight in chain.from_iterable(weights)):
            return "a bias needs a gradient"
        if (key := (dtype, active.kernels)) not in self._dense_kernels:
            self._dense_kernels[key] = [[choose_kernel(WeightSpec.of(w), *key).kernel for w in own] for own in weights]
        return FrozenExperts(run, [list(zip(*both)) for both in zip(self._dense_kernels[key], weights)], self._gate)


def has_packed_experts(experts: nn.Module) -> bool:
    """A quick look at the first expert, which spares a dense model all the rest."""
    first: Any = next(iter(experts._modules.values()), None)
    names = getattr(first, "projection_names", None)
    return names is not None and hasattr(first._modules[names[0]], "packed_weight")


def bind_experts(experts: nn.Module) -> ExpertsBinding:
    """Checks the weights, and gives the list a new binding."""
    binding = vars(experts)[BINDING] = ExpertsBinding(experts, vars(experts).get(BINDING))
    return binding


def grouped_runner(
    experts: nn.Module, x: Tensor, top_k: int, router_tensors: Iterable[Tensor], may_train: bool = False
) -> RunExperts | None:
    """None where the experts must be called one by one.

    `router_tensors` are those that `topk_weights` come from. They or x may need a gradient only with `may_train`.
    """
    if not is_eager(x) or not x.numel() or not has_packed_experts(experts):
        return None
    if isinstance(gpu := gpu_info(x.device), str):  # and checking the experts would only slow the loop down
        note("experts", f"a block of experts ran as a Python loop, because {gpu}")
        return None
    binding: ExpertsBinding | None = vars(experts).get(BINDING)
    with without_function_modes():  # or a mode would be told of each tensor's address
        is_current = binding is not None and binding.watch.is_current(experts)
    if binding is None or not is_current:
        if is_capturing(x):
            note("experts", "a block of experts was captured before its first call, which makes its table of addresses")
            return None
        binding = bind_experts(experts)
    return binding.runner(x, top_k, router_tensors, may_train)


def grouped_forward(
    experts: nn.Module, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, may_train: bool = False
) -> Tensor | None:
    """The weighted sum of each token's experts, or None where they must be called one by one."""
    if not is_eager(x) or x.dim() != 2 or topk_ids.shape != topk_weights.shape:
        return None
    run = grouped_runner(experts, x, topk_ids.shape[-1], [topk_weights], may_train)
    return run(x, topk_ids, topk_weights) if run else None


def _weights_of(experts: nn.Module) -> list[list[PackedWeight]]:
    _, *modules = experts.modules()
    if not all(map(only_computes, modules)) or any(m._backward_hooks or m._backward_pre_hooks for m in modules):
        raise NotGroupable("an expert has a hook, or is offloaded")
    held = ((m, name) for m in modules for name, parameter in m._parameters.items() if parameter is not None)
    if experts._parameters or any(name != "weight" or not is_borrowed(module) for module, name in held):
        raise NotGroupable("an expert has an adapter, or a layer that is not packed")
    return list(map(_projections, experts._modules.values()))


def _projections(expert: Any) -> list[PackedWeight]:
    layers = [getattr(expert, name) for name in getattr(expert, "projection_names", ())]
    weights = list(map(weight_on_our_kernels, layers))
    has_state = any(child.state_dict() for child in expert.children() if child not in layers)
    if has_state or len(weights) not in (2, 3) or any(weight is None for weight in weights):
        raise NotGroupable("an expert is not two or three layers on our kernels and an activation without tensors")
    for module, mark in ((expert, "projection_names"), *((layer, "packed_weight") for layer in layers)):
        if not runs_own_code(module, mark):
            raise NotGroupable(f"the class {type(module).__name__} in an expert is not a known one, or was changed")
    return [weight for weight in weights if weight is not None]


def _tables(weights: list[list[PackedWeight]]) -> tuple[Tables, Tables]:
    *inward, down = zip(*weights)
    if any((part[0].layout.shape, part[0].device) != (down[0].layout.shape[::-1], down[0].device) for part in inward):
        raise NotGroupable("the projections of an expert do not fit together")
    return weight_tables(inward), weight_tables([down])
