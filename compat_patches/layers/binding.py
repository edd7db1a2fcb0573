"""A packed layer's binding: its checked weight, the kernel that runs it, and its last launch.

The binding is an attribute of the layer, ours or upstream's, and dies with it. It holds no tensor of the layer, so
moving or offloading a weight frees its memory at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor, nn

from ..engine.messages import note
from ..engine.settings import active
from ..formats import PackedWeight
from ..kernels import LinearKernel, WeightSpec, choose_kernel
from ..kernels.interface import CachedDequantize, CachedLaunch
from .functional import needs_autograd_or_autocast, quantized_linear
from .snapshot import LOAD_COUNT, Snapshot, tensor_slots
from .tracing import is_capturing, is_compiling, is_jit_tracing

BINDING = "_binding"
_MOST_DECODING_ROWS = 64

WeightOf = Callable[[Any], Optional[PackedWeight]]


class Transient:
    """For state that is valid in one process and for one module. A copy or a pickle of it is None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class TrainingLaunches(NamedTuple):
    """What both passes of a training step repeat."""

    input: tuple[Any, ...]  # the kind that `matmul` takes
    kernel: LinearKernel
    matmul: CachedLaunch | None
    dequantize: CachedDequantize | None


class Binding(Transient):
    def __init__(self, layer: nn.Module, weight: PackedWeight) -> None:
        self.spec, self.preference = WeightSpec.of(weight), active.kernels
        self.snapshot = Snapshot([layer], tensor_slots(layer))
        self.declined = ""  # why the fastest back end did not take the last call
        self.last_launch: tuple[tuple[Any, ...], CachedLaunch] | None = None  # with the kind of input that it takes
        self.training_launches: TrainingLaunches | None = None
        self._kernels: dict[torch.dtype, tuple[LinearKernel, str]] = {}

    def is_current(self) -> bool:
        return self.preference == active.kernels and self.snapshot.is_current()

    def kernel(self, dtype: torch.dtype) -> LinearKernel:
        if dtype not in self._kernels:
            choice = self._kernels[dtype] = choose_kernel(self.spec, dtype, self.preference)
            if choice.declined:
                note("kernels", f"a packed layer runs on plain torch, because {choice.declined}")
        kernel, self.declined = self._kernels[dtype]
        return kernel


def bind(layer: nn.Module, weight: PackedWeight) -> Binding:
    """Checks the weight, and gives the layer a new binding."""
    binding, slots = Binding(layer, weight), list(tensor_slots(layer))
    is_watched = set(map(id, weight.tensors())) <= {id(table.get(key)) for table, key, _ in slots}
    # During a capture g_idx cannot be read, and the binding takes the slow kernel that is right for any.
    vars(layer)[BINDING] = binding if is_watched and not is_capturing(weight.qweight) else None
    return binding


def packed_forward(layer: nn.Module, x: Tensor, weight_of: WeightOf) -> Tensor | None:
    """The `forward` of any packed linear layer. None if `weight_of(layer)` is None, so that upstream's code runs.

    Decoding is bound by the host, and calls each layer with one shape throughout. So the first lines only repeat the
    last launch.
    """
    is_plain = not is_compiling() and type(x) is Tensor and not is_jit_tracing()
    if is_plain:
        binding: Binding | None = layer.__dict__.get(BINDING)
        if binding is not None and not binding.is_current():
            binding = None
        key = (x.shape, x.dtype, x.get_device(), x.requires_grad)
        last = binding and binding.last_launch
        if last and last[0] == key and (out := last[1](x)) is not None:
            return out

    weight = weight_of(layer)
    if weight is None:
        return None
    if not is_plain or needs_autograd_or_autocast(x, weight):
        return quantized_linear(x, weight)
    if binding is None or binding.spec.layout != weight.layout:
        binding = bind(layer, weight)
    kernel = binding.kernel(x.dtype)
    out = kernel.matmul(x, weight)
    if _is_decoding(x, weight) and (launch := kernel.cached_launch(x, weight)):
        binding.last_launch = key, launch
    return out


def note_reload(layer: nn.Module) -> None:
    """Call when a layer's state is loaded in place. In inference mode, torch keeps no count of such writes."""
    vars(layer)[LOAD_COUNT] = vars(layer).get(LOAD_COUNT, 0) + 1
    if (g_idx := getattr(layer, "g_idx", None)) is not None:
        PackedWeight.forget_act_order(g_idx)


def _is_decoding(x: Tensor, weight: PackedWeight) -> bool:
    """A loop over experts passes a matrix whose height keeps changing, and a launch for that is not worth keeping."""
    rows = x.shape[:-1].numel()
    may_train = x.requires_grad or (weight.bias is not None and weight.bias.requires_grad)
    return not may_train and (rows == 1 or (x.dim() > 2 and rows <= _MOST_DECODING_ROWS))
