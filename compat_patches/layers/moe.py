"""The binding of a list of experts to the grouped kernel, for as long as the kernel computes what they would.

The experts stay ordinary modules, and the kernel reads their tensors through tables of addresses. So every call checks
that they are as they were. An expert takes part by having `projection_names` (gate, up, down) and `act_fn`, and a layer
by having `packed_weight()`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.messages import note
from ..engine.settings import active
from ..formats import PackedWeight
from ..kernels import LinearKernel, WeightSpec, choose_kernel, triton
from ..kernels.triton.matmul.weight_table import NotGroupable, WeightTable, weight_tables
from .binding import BINDING, Transient
from .expert_gradients import FrozenExperts
from .snapshot import Snapshot, call_slots, outline_of, tensor_slots
from .tracing import is_capturing, is_eager

_SILU = ("SiLU", "SiLUActivation")  # torch's and transformers'

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]  # of (x, topk_ids, topk_weights)
Tables = tuple[WeightTable, ...]  # of one product


class ExpertsBinding(Transient):
    def __init__(self, experts: nn.Module, previous: ExpertsBinding | None) -> None:
        _, *modules = experts.modules()
        slots = chain(call_slots(experts), *map(call_slots, modules), *map(tensor_slots, modules))
        self.snapshot = Snapshot([experts, *modules], slots)
        self._outline = outline_of([experts, *modules])
        self.declined = ""  # why the last call was left to the loop over the experts
        # A graph holds only a table's address, and we cannot tell when it dies. So these last as long as the block.
        self._captured: list[object] = previous._captured if previous else []
        act_fn = getattr(next(experts.children()), "act_fn", None)
        self._act_fn: Any = None if type(act_fn).__name__ in _SILU else act_fn
        self._dense_kernels: dict[tuple[torch.dtype, str], list[list[LinearKernel]]] = {}  # for a backward pass
        self._tables: tuple[Tables, Tables] | str
        try:
            self._tables = _tables(experts, modules)
        except NotGroupable as reason:
            self._tables = str(reason)

    def is_current(self, experts: nn.Module, x: Tensor) -> bool:
        """The whole check outlasts a single token's work, so that gets a quick one. Any prompt gets the whole."""
        if x.numel() > x.shape[-1] or self.obstacle:
            return self.snapshot.is_current()
        if self._outline.is_current():
            return self.snapshot.is_alive()
        self._outline = outline_of(list(experts.modules()))
        return self.snapshot.is_current()

    @property
    def obstacle(self) -> str | None:
        """What keeps these experts off the kernel, whatever their input."""
        return self._tables if isinstance(self._tables, str) else None

    def runner(
        self, x: Tensor, top_k: int, router_tensors: Iterable[Tensor], trainable: nn.Module | None
    ) -> RunExperts | None:
        """`trainable` is the list of experts, if the caller wants the kernel in training too."""
        found = self._runner_or_reason(x, top_k, router_tensors, trainable)
        self.declined = found if isinstance(found, str) else ""
        if isinstance(found, str):
            note("experts", f"a block of experts ran as a Python loop, because {found}")
            return None
        return found

    def _runner_or_reason(
        self, x: Tensor, top_k: int, router_tensors: Iterable[Tensor], trainable: nn.Module | None
    ) -> RunExperts | str:
        if isinstance(self._tables, str):
            return self._tables
        is_training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in chain([x], router_tensors))
        if is_training and (trainable is None or torch._C._are_functorch_transforms_active()):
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
        run = functools.partial(kernel.run, gate_up, down, self._act_fn)
        return self._with_gradients(run, trainable, x.dtype) if is_training else run

    def _with_gradients(self, run: RunExperts, experts: Any, dtype: torch.dtype) -> RunExperts | str:
        weights = [[each._modules[name].packed_weight() for name in each.projection_names] for each in experts]
        if any(weight.bias is not None and weight.bias.requires_grad for weight in chain.from_iterable(weights)):
            return "a bias needs a gradient"
        if (key := (dtype, active.kernels)) not in self._dense_kernels:
            self._dense_kernels[key] = [[choose_kernel(WeightSpec.of(w), *key).kernel for w in own] for own in weights]
        return FrozenExperts(run, [list(zip(*both)) for both in zip(self._dense_kernels[key], weights)], self._act_fn)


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
    binding: ExpertsBinding | None = vars(experts).get(BINDING)
    with torch._C.DisableTorchFunction():  # or a mode would be told of each tensor's address
        is_current = binding is not None and binding.is_current(experts, x)
    if binding is None or not is_current:
        if is_capturing(x):
            note("experts", "a block of experts was captured before its first call, which makes its table of addresses")
            return None
        binding = bind_experts(experts)
    return binding.runner(x, top_k, router_tensors, experts if may_train else None)


def grouped_forward(
    experts: nn.Module, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, may_train: bool = False
) -> Tensor | None:
    """The weighted sum of each token's experts, or None where they must be called one by one."""
    if not is_eager(x) or x.dim() != 2 or topk_ids.shape != topk_weights.shape:
        return None
    run = grouped_runner(experts, x, topk_ids.shape[-1], [topk_weights], may_train)
    return run(x, topk_ids, topk_weights) if run else None


def only_computes(module: nn.Module) -> bool:
    """Whether a call of the module does nothing but run its class's `forward`.

    Over several GPUs, accelerate hooks every module just to move its input. That does not count.
    """
    # Once it has been asked for hidden states, transformers leaves hooks that do nothing in other calls.
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    if any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks):
        return False
    attributes = vars(module)
    if "_hf_hook" in attributes:
        hook = attributes["_hf_hook"]
        is_move = type(hook).__name__ == "AlignDevicesHook" and not hook.offload
        return is_move and isinstance(attributes.get("forward"), functools.partial)
    own = MethodType(type(module).forward, module)  # which is what removing a wrapper leaves
    return bool(attributes.get("forward", own) == own) and attributes.get("_compiled_call_impl") is None


def _tables(experts: nn.Module, modules: list[nn.Module]) -> tuple[Tables, Tables]:
    if not all(map(only_computes, modules)):
        raise NotGroupable("an expert has a hook, or is offloaded")
    if next(experts.parameters(), None) is not None:
        raise NotGroupable("an expert has an adapter, or a layer that is not packed")
    gate, up, down = zip(*map(_projections, experts._modules.values()))
    if len({type(expert.act_fn) for expert in experts.children()}) > 1:
        raise NotGroupable("the experts differ in their activation")
    fits = gate[0].layout.shape == up[0].layout.shape == down[0].layout.shape[::-1]
    if not fits or gate[0].device != down[0].device:
        raise NotGroupable("the projections of an expert do not fit together")
    return weight_tables([gate, up]), weight_tables([down])


def _projections(expert: Any) -> list[PackedWeight]:
    layers = [getattr(expert, name) for name in getattr(expert, "projection_names", ())]
    # PEFT's wrappers are asked by their class: they would pass the question on to the layer inside.
    weights = [layer.packed_weight() for layer in layers if hasattr(type(layer), "packed_weight")]
    has_state = any(child.state_dict() for child in expert.children() if child not in layers)
    if has_state or len(weights) != 3 or any(weight is None for weight in weights):
        raise NotGroupable("an expert is not three layers on our kernels and an activation without tensors")
    return weights
