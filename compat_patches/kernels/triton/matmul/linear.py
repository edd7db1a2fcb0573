"""One linear layer on the Triton kernels."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....formats import Layout, PackedWeight
from ....torch_internals import is_any_autocast_enabled
from ...interface import CachedDequantize, CachedLaunch, LinearKernel, Unavailable, WeightSpec
from ...reference import expand_and_multiply
from ..runtime.fixed_weights import are_weights_fixed, fixed_weights
from ..runtime.launcher import LARGEST_KEPT_SCRATCH, allocator
from ..runtime.memory import is_readable, readable
from .operands import kernel_operands
from .plan import Plan
from .product import Launch, Weights


class TritonKernel(LinearKernel):
    """Loads all that any number of rows could need at once, so that a new prompt length never stalls a model."""

    def __init__(self, spec: WeightSpec, dtype: torch.dtype) -> None:
        self._spec, self._dtype, self._plan = spec, dtype, Plan((spec,), dtype, Weights.ONE)
        self._device, product = self._plan.device, self._plan.product
        self._dequantize = self._device.shared(product.variant(product.tiling.dequantize_tile))
        self._dense_launch, self._is_transposed = product.dequantize_launch(), not product.tiling.is_k_major
        self._dense_shape = spec.layout.shape[::-1] if self._is_transposed else spec.layout.shape
        variants = [self._dequantize, *self._plan.usual_variants()]
        self._device.try_load(variants)
        if all(variant.failure for variant in variants):
            raise Unavailable(str(self._dequantize.failure))

    def matmul(self, x: Tensor, weight: PackedWeight, keep_scratch: bool = True) -> Tensor:
        if are_weights_fixed() and not all(map(is_readable, kernel_operands(weight, self._spec.act_order))):
            with fixed_weights(False):  # they are copied just before the launch
                return self.matmul(x, weight, keep_scratch)
        launch = self._launch_for(x)
        if launch is None:
            if self._is_plain_product(x):
                return x @ self.dequantize(weight)
            return expand_and_multiply(x, weight, lambda: self.dequantize(weight))
        out = x.new_empty((*x.shape[:-1], self._plan.width))
        self._plan.run(launch, readable(x), out, self._operands(weight), keep_scratch)
        return out

    def dequantize(self, weight: PackedWeight) -> Tensor:
        if not self._device.can_launch(self._dequantize):
            return weight.dequantize(self._dtype)
        tensors, launch = self._operands(weight)[:-1], self._dense_launch
        dense = tensors[0].new_empty(self._dense_shape, dtype=self._dtype)
        self._device.launch(self._dequantize, launch.grid, (dense, *tensors), launch.numbers)
        return dense.T if self._is_transposed else dense

    def cached_dequantize(self, weight: PackedWeight) -> CachedDequantize | None:
        """It is tied to the current stream, and refuses another."""
        tensors, device = kernel_operands(weight, self._spec.act_order)[:-1], self._device
        index, stream_of, is_current = device.index, device.stream_of, device.is_current
        stream, codes = stream_of(index), tensors[0].data_ptr()
        run = self._dequantize.bound(self._dense_launch.grid, stream, tensors[1:], self._dense_launch.numbers)
        if run is None or not all(map(is_readable, tensors)):
            return None
        new_dense, is_transposed = allocator(self._dense_shape, self._dtype), self._is_transposed

        def dequantize() -> Tensor | None:
            if not is_current() or stream_of(index) != stream:
                return None
            dense = new_dense()
            run(dense.data_ptr(), codes)
            return dense.T if is_transposed else dense

        return dequantize

    def cached_launch(self, like: Tensor, weight: PackedWeight) -> CachedLaunch | None:
        """It is tied to the current stream and its scratch memory, so it refuses another stream and a capture.

        It also refuses while the weights are fixed, when a faster loop may run.
        """
        with fixed_weights(False):  # the launch outlasts that promise
            launch = self._launch_for(like)
        tensors, device = kernel_operands(weight, self._spec.act_order), self._device
        index, stream_of, is_current = device.index, device.stream_of, device.is_current
        stream, is_capturing = stream_of(index), torch.cuda.is_current_stream_capturing
        if launch is None:
            return self._cached_product(like, weight)
        if launch.scratch_floats > LARGEST_KEPT_SCRATCH or not all(map(is_readable, tensors)):
            return None
        if not is_current() or (stream and is_capturing()):
            return None
        scratch = device.scratch(like, launch.scratch_floats)
        run = self._plan.variants[launch.tile].bound(launch.grid, stream, (scratch, *tensors), launch.numbers)
        if run is None:
            return None
        new_output = allocator((*like.shape[:-1], self._plan.width), like.dtype)

        def matmul(x: Tensor, _kept_alive: Tensor = scratch) -> Tensor | None:
            address = x.data_ptr()
            if address % 16 or not x.is_contiguous() or not is_current() or are_weights_fixed():
                return None
            if stream_of(index) != stream or (stream and is_capturing()):
                return None
            out = new_output()
            run(address, out.data_ptr())
            return out

        return matmul

    def _cached_product(self, like: Tensor, weight: PackedWeight) -> CachedLaunch | None:
        """Dequantizes and calls cuBLAS. That reads a bias from its tensor, which a launch may not keep alive."""
        is_plain = self._fits(like) and like.numel() and not self._spec.has_bias
        if not is_plain or (dequantize := self.cached_dequantize(weight)) is None:
            return None
        new_output = allocator((*like.shape[:-1], self._plan.width), like.dtype)

        def matmul(x: Tensor) -> Tensor | None:
            if not x.is_contiguous() or (dense := dequantize()) is None:
                return None
            return torch.matmul(x, dense, out=new_output())  # `out=` keeps autocast from changing the dtype

        return matmul

    def _launch_for(self, x: Tensor) -> Launch | None:
        """None also for an input that does not fit, which `expand_and_multiply` then names."""
        if x.shape[-1:] != (self._spec.layout.in_features,) or x.device != self._spec.device:
            return None
        return self._plan.for_rows(math.prod(x.shape[:-1]))

    def _is_plain_product(self, x: Tensor) -> bool:
        """Whether one call of torch does all that `expand_and_multiply` does in eight."""
        is_watched = torch.is_grad_enabled() or is_any_autocast_enabled()
        return self._fits(x) and x.is_contiguous() and not (self._spec.has_bias or is_watched)

    def _fits(self, x: Tensor) -> bool:
        spec = self._spec
        return x.shape[-1:] == (spec.layout.in_features,) and x.device == spec.device and x.dtype == self._dtype

    def _operands(self, weight: PackedWeight) -> tuple[Tensor, ...]:
        return kernel_operands(weight, self._spec.act_order, readable)


class PaddedKernel(LinearKernel):
    """For sizes that the kernels cannot read. Each call pads a passing copy of the packed tensors with zeros."""

    def __init__(self, layout: Layout, kernel: LinearKernel) -> None:
        self._layout, self._kernel = layout, kernel

    def matmul(self, x: Tensor, weight: PackedWeight, keep_scratch: bool = True) -> Tensor:
        weight.check_input(x)
        k, n = weight.layout.shape
        x = pad(x.detach(), (0, self._layout.in_features - k))
        with fixed_weights(False):
            return self._kernel.matmul(x, self._padded(weight), keep_scratch)[..., :n].contiguous()

    def dequantize(self, weight: PackedWeight) -> Tensor:
        k, n = weight.layout.shape
        return self._kernel.dequantize(self._padded(weight))[:k, :n]

    def _padded(self, weight: PackedWeight) -> PackedWeight:
        shapes = {field: spec.shape for field, spec in self._layout.tensor_specs().items()}
        tensors = {
            field: pad(tensor, [edge for to, size in zip(shape, tensor.shape) for edge in (to - size, 0)][::-1])
            for field, shape in {**shapes, "bias": (self._layout.out_features,)}.items()
            if (tensor := {**weight.tensors, "bias": weight.bias}.get(field)) is not None
        }
        return PackedWeight(self._layout, tensors, tensors.pop("bias", None))
