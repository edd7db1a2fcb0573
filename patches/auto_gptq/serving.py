"""Runs chosen calls of a `QuantLinear` class on our kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from compat_patches.editor import Editor, Function
from compat_patches.kernels import dispatch
from compat_patches.kernels.layouts import Layout, Packed
from compat_patches.layers.decoding import remembered, repeated

from ..kernel_choice import stored
from .v2_config import is_marked_v2


def serve(editor: Editor, layer_class: Any, wanted: Callable[[Any, Tensor | None], bool]) -> Function:
    """`wanted(layer, x)` picks the calls, and gets no x when asked about all of them. Returns a `packed_weight`."""
    rewrites_weights = layer_class.QUANT_TYPE.startswith("exllama")

    def packed_for(self: Any, x: Tensor | None) -> Packed | None:
        g_idx = stored(self, "g_idx")
        # Fused attention joins three g_idx, each for its own columns.
        fused = g_idx is not None and g_idx.shape == (3 * self.infeatures,)
        if fused or not wanted(self, x) or (rewrites_weights and _was_rewritten(self)):
            return None
        zero_offset = 0 if is_marked_v2(self) else 1
        layout = Layout("gptq", self.bits, self.infeatures, self.outfeatures, self.group_size, zero_offset)
        qweight, scales, qzeros = stored(self, "qweight"), stored(self, "scales"), stored(self, "qzeros")
        return Packed(layout, qweight, scales, qzeros, g_idx, stored(self, "bias"))

    def layer_forward(original: Function) -> Function:
        def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            if wanted(self, None) and (out := repeated(self, x)) is not None:
                return out
            packed = packed_for(self, x)
            return original(self, x, *args, **kwargs) if packed is None else remembered(self, x, packed)

        return forward

    def layer_post_init(original: Function) -> Function:
        def post_init(self: Any, *args: Any, **kwargs: Any) -> Any:
            return None if wanted(self, None) else original(self, *args, **kwargs)

        return post_init

    editor.wrap("QuantLinear.forward", layer_forward, ("self", "x"))
    editor.wrap("QuantLinear._load_from_state_dict", _forgetting_g_idx)
    if rewrites_weights:
        editor.wrap("QuantLinear.post_init", layer_post_init)
    return lambda layer: packed_for(layer, None)


def _was_rewritten(layer: Any) -> bool:
    """exllama's `post_init` reorders `qweight` in place. After it, only the extension can read the layer."""
    return getattr(layer, "q4", None) is not None or getattr(layer, "q_handle", None) is not None


def _forgetting_g_idx(original: Function) -> Function:
    def load(self: Any, *args: Any, **kwargs: Any) -> Any:
        dispatch.forget(self.g_idx)
        return original(self, *args, **kwargs)

    return load
