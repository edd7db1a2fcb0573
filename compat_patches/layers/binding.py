"""A packed layer's binding: its checked weight, the kernel that runs it, and its last launch.

The binding is an attribute of the layer, ours or upstream's, and dies with it. It holds no tensor of the layer, so
moving or offloading a weight frees its memory at once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor, nn

from ..engine.messages import note
from ..engine.settings import active
from ..formats import PackedWeight
from ..formats.affine import read_again
from ..kernels import LinearKernel, WeightSpec, choose_kernel, triton
from ..kernels.interface import CachedDequantize, CachedLaunch
from .functional import needs_autograd_or_autocast, quantized_linear
from .snapshot import Snapshot, held_tensors, is_borrowed, tensor_slots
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


class WeakWeight:
    """Gives a weight again, quickly, for as long as something else keeps its tensors alive."""

    def __init__(self, weight: PackedWeight) -> None:
        self._layout, self._bias = weight.layout, None if weight.bias is None else weakref.ref(weight.bias)
        self._tensors = [(name, weakref.ref(tensor)) for name, tensor in weight.tensors.items()]

    def __call__(self) -> PackedWeight:
        tensors: dict[str, Any] = {name: tensor() for name, tensor in self._tensors}
        return PackedWeight(self._layout, tensors, None if self._bias is None else self._bias())


class Binding(Transient):
    def __init__(self, layer: nn.Module, weight: PackedWeight, is_final: bool) -> None:
        self.spec, self.preference, self.weight = WeightSpec.of(weight), active.kernels, WeakWeight(weight)
        self.snapshot = Snapshot([layer], tensor_slots(layer))
        self.is_final = is_final  # false while the layer's tensors may yet take a faster form
        self.last_launch: tuple[tuple[Any, ...], CachedLaunch] | None = None  # with the kind of input that it takes
        self.training_launches: TrainingLaunches | None = None
        self._kernels: dict[torch.dtype, LinearKernel] = {}
        self._is_borrowed = is_borrowed(layer)

    def is_current(self) -> bool:
        return self.preference == active.kernels and self.snapshot.is_current()

    def takes(self, dtype: torch.dtype) -> bool:
        """A borrowed layer's own code is faster than our plain torch."""
        if not self._is_borrowed:
            return True
        if not (declined := triton.obstacle(self.spec, dtype, self.preference)) and dtype not in self._kernels:
            self._kernels[dtype], declined = choose_kernel(self.spec, dtype, self.preference)
        if declined:
            note("borrowed", f"a layer runs on its own library's code, because {declined}")
        return not declined

    def kernel(self, dtype: torch.dtype) -> LinearKernel:
        if dtype not in self._kernels:
            self._kernels[dtype], declined = choose_kernel(self.spec, dtype, self.preference)
            if declined:
                note("kernels", f"a packed layer runs on plain torch, because {declined}")
        return self._kernels[dtype]


def weight_on_our_kernels(module: Any) -> PackedWeight | None:
    """For a packed linear layer, ours or upstream's, that our kernels can read where it is.

    The class is asked, since PEFT's wrappers would pass the question on to the layer inside.
    """
    return module.packed_weight() if hasattr(type(module), "packed_weight") else None


def kernel_dtype(layer: Any, dtype: torch.dtype) -> torch.dtype | None:
    """In which a packed layer multiplies an input of this dtype. None if it does so by its own library's code."""
    return layer.kernel_dtype(dtype) if is_borrowed(layer) else dtype


def bind(layer: nn.Module, weight: PackedWeight, is_final: bool = True) -> Binding:
    """Checks the weight, and gives the layer a new binding. That lasts for one call if the weight is a passing copy."""
    binding, used = Binding(layer, weight, is_final), [*weight.tensors.values(), weight.bias]
    is_watched = set(map(id, used)) <= {id(None), *map(id, held_tensors(layer))}
    # During a capture g_idx cannot be read, and the binding takes the slow kernel that is right for any.
    vars(layer)[BINDING] = binding if is_watched and not is_capturing(weight.codes) else None
    return binding


def for_a_call(layer: Any, binding: Binding | None, weight_of: WeightOf) -> tuple[Binding, PackedWeight] | None:
    """`binding` is the layer's, if that is current. None if `weight_of(layer)` is None."""
    if binding is not None and binding.is_final:
        return binding, binding.weight()
    is_final = layer.settle(is_called=True) if hasattr(type(layer), "settle") else True
    if binding is not None and binding.is_current():
        binding.is_final = is_final
        return binding, binding.weight()
    weight = weight_of(layer)
    return None if weight is None else (bind(layer, weight, is_final), weight)


def packed_forward(layer: nn.Module, x: Tensor, weight_of: WeightOf) -> Tensor | None:
    """The `forward` of any packed linear layer. None where upstream's code is to run, as if `weight_of` gives None.

    Decoding is bound by the host, and calls each layer with one shape throughout. So the first lines only repeat the
    last launch.
    """
    if is_compiling() or type(x) is not Tensor or is_jit_tracing():
        weight = weight_of(layer)
        return None if weight is None else quantized_linear(x, weight)
    binding: Binding | None = layer.__dict__.get(BINDING)
    if binding is not None and not binding.is_current():
        binding = None
    key = (x.shape, x.dtype, x.get_device(), x.requires_grad, torch.is_grad_enabled())
    last = binding and binding.last_launch
    if last and last[0] == key and (out := last[1](x)) is not None:
        return out

    if (found := for_a_call(layer, binding, weight_of)) is None or not found[0].takes(x.dtype):
        return None
    binding, weight = found
    if needs_autograd_or_autocast(x, weight):
        return quantized_linear(x, weight)
    kernel = binding.kernel(x.dtype)
    out = kernel.matmul(x, weight)
    if _is_decoding(x, weight) and (launch := kernel.cached_launch(x, weight)):
        binding.last_launch = key, launch
    return out


def note_reload(layer: nn.Module) -> None:
    """Call when a layer's state is loaded in place, so that its g_idx is checked again in inference mode too."""
    for name, tensor in layer._buffers.items():
        if name.endswith("g_idx") and type(tensor) is Tensor:
            read_again(tensor)


def _is_decoding(x: Tensor, weight: PackedWeight) -> bool:
    """A loop over experts passes a matrix whose height keeps changing, and a launch for that is not worth keeping."""
    rows = x.shape[:-1].numel()
    may_train = torch.is_grad_enabled() and isinstance(weight.bias, nn.Parameter)  # a frozen one may be thawed
    return not may_train and (rows == 1 or (x.dim() > 2 and rows <= _MOST_DECODING_ROWS))
