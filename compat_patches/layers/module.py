"""Our own modules for AWQ and GPTQ weights. Their tensors have the names, shapes and types that checkpoints use."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad

from ..kernels import dispatch
from ..kernels.layouts import Layout, Packed, ceil_div
from .decoding import remembered, repeated
from .linear import dense_weight, quantized_linear

_GPTQ_UNIT = 32  # the kernels read whole runs of this many inputs and outputs


def packed_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    _, bits, k, n, _, _ = layout
    across = ceil_div(n * bits, 32)
    shapes: dict[str, tuple[int, ...]] = {"qzeros": (layout.groups, across), "scales": (layout.groups, n)}
    if layout.format == "awq":
        return {"qweight": (k, across), **shapes}
    return {"qweight": (ceil_div(k * bits, 32), n), **shapes, "g_idx": (k,)}


class PackedModule(nn.Module):
    """Holds one packed weight."""

    layout: Layout
    qweight: Tensor
    qzeros: Tensor
    scales: Tensor
    g_idx: Tensor | None

    def hold(self, layout: Layout, qweight: Tensor, scales: Tensor, qzeros: Tensor, g_idx: Tensor | None) -> None:
        self.layout = layout
        for name, tensor in (("qweight", qweight), ("qzeros", qzeros), ("scales", scales), ("g_idx", g_idx)):
            self.register_buffer(name, tensor)

    def _padded(self) -> tuple[Layout, Tensor, Tensor, Tensor, Tensor | None]:
        """The weight at a size that the kernels take. Where that is not its own size, this is a passing copy."""
        k, n = self.layout.in_features, self.layout.out_features
        extra_k, extra_n = (-k % _GPTQ_UNIT, -n % _GPTQ_UNIT) if self.layout.format == "gptq" else (0, 0)
        if not extra_k and not extra_n:
            return self.layout, self.qweight, self.scales, self.qzeros, self.g_idx
        layout = self.layout._replace(in_features=k + extra_k, out_features=n + extra_n)
        shapes = packed_shapes(layout)

        def grown(name: str) -> Tensor:
            tensor = getattr(self, name)
            return pad(tensor, [edge for to, size in zip(shapes[name], tensor.shape) for edge in (to - size, 0)][::-1])

        return (
            layout,
            grown("qweight"),
            grown("scales"),
            grown("qzeros"),
            None if self.g_idx is None else grown("g_idx"),
        )

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        dispatch.forget(self.g_idx)
        super()._load_from_state_dict(*args, **kwargs)


class QuantizedLinear(PackedModule):
    """`nn.Linear` over a packed weight. It computes in the dtype of its input.

    Set `bias_is_zero` to keep a bias in `state_dict()` only. auto-gptq saves zeros for the layers that have none.
    """

    bias: Tensor | None

    def __init__(
        self,
        layout: Layout,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.hold(layout, qweight, scales, qzeros, g_idx)
        self.register_buffer("bias", bias)
        self.in_features, self.out_features, self.bias_is_zero = layout.in_features, layout.out_features, False
        self.infeatures, self.outfeatures = self.in_features, self.out_features  # what PEFT reads before 0.13
        self._fits_kernels = layout.format != "gptq" or not (self.in_features | self.out_features) % _GPTQ_UNIT

    def packed_weight(self) -> Packed | None:
        if not self._fits_kernels:
            return None
        held: dict[str, Any] = self._buffers  # four times as fast as the attributes
        bias = None if self.bias_is_zero else held["bias"]
        return Packed(self.layout, held["qweight"], held["scales"], held["qzeros"], held["g_idx"], bias)

    def forward(self, x: Tensor) -> Tensor:
        if (out := repeated(self, x)) is not None:
            return out
        if (packed := self.packed_weight()) is not None:
            return remembered(self, x, packed)
        padded = self._padded()
        out = quantized_linear(pad(x, (0, padded[0].in_features - self.in_features)), *padded)[..., : self.out_features]
        return out.contiguous() if self.bias is None else out + self.bias.to(out.dtype)

    def extra_repr(self) -> str:
        name, bits, k, n, group_size, _ = self.layout
        return f"{name}, bits={bits}, in_features={k}, out_features={n}, group_size={group_size}"

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.bias_is_zero and f"{prefix}bias" in state_dict:
            self.bias_is_zero = not state_dict[f"{prefix}bias"].any()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _UnpackedOnRead(PackedModule):
    dtype_marker: Tensor

    @property
    def weight(self) -> Tensor:
        dense = dense_weight(*self._padded(), self.dtype_marker.dtype)
        return dense[: self.layout.in_features, : self.layout.out_features].T


def pack_in_place(module: Any, *packed: Any) -> None:
    """For a module whose own code reads `self.weight`, such as an MoE router. Takes the arguments of `hold`."""
    module.register_buffer("dtype_marker", module.weight.new_empty(0), persistent=False)  # follows `model.to(dtype)`
    del module.weight
    module.__class__ = _unpacking_on_read(module.__class__)
    module.hold(*packed)


@functools.cache
def _unpacking_on_read(dense_class: type) -> type:
    return type(dense_class.__name__, (_UnpackedOnRead, dense_class), {})


class ScaledActivation(nn.Module):
    """Where an activation feeds a packed layer directly, AWQ divides its output by that layer's input scales."""

    scales: Tensor

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.act(x) / self.scales
        return out.to(x.dtype)
