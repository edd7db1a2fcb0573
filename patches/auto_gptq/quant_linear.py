"""Runs chosen calls of a `QuantLinear` class on our kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from compat_patches.editor import Editor, Function
from compat_patches.formats import GptqLayout, PackedWeight
from compat_patches.layers.binding import note_reload, packed_forward

from .._shared.kernel_choice import get_buffer
from .v2_config import is_marked_v2


def route_to_our_kernels(editor: Editor, layer_class: Any, wanted: Callable[[Any, Tensor | None], bool]) -> Function:
    """`wanted(layer, x)` picks the calls. With an x of None, it is asked whether it wants every call of that layer.

    Returns a `packed_weight` method, which gives None for a layer that is not wholly ours.
    """
    rewrites_weights = layer_class.QUANT_TYPE.startswith("exllama")

    def is_ours(layer: Any, x: Tensor | None) -> bool:
        return wanted(layer, x) and not (rewrites_weights and _was_rewritten(layer))

    def layer_forward(original: Function) -> Function:
        def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            out = packed_forward(self, x, _weight_of) if is_ours(self, x) else None
            return original(self, x, *args, **kwargs) if out is None else out

        return forward

    def layer_post_init(original: Function) -> Function:
        def post_init(self: Any, *args: Any, **kwargs: Any) -> Any:
            return None if wanted(self, None) else original(self, *args, **kwargs)

        return post_init

    editor.wrap("QuantLinear.forward", layer_forward, ("self", "x"))
    editor.wrap("QuantLinear._load_from_state_dict", _noting_reload)
    if rewrites_weights:
        editor.wrap("QuantLinear.post_init", layer_post_init)
    return lambda layer: _weight_of(layer) if is_ours(layer, None) else None


def _weight_of(layer: Any) -> PackedWeight | None:
    g_idx = get_buffer(layer, "g_idx")
    if g_idx is not None and g_idx.shape == (3 * layer.infeatures,):  # fused attention joins those of q, k and v
        return None
    zero_offset = 0 if is_marked_v2(layer) else 1
    layout = GptqLayout(layer.bits, layer.infeatures, layer.outfeatures, layer.group_size, zero_offset)
    qweight, scales, qzeros = get_buffer(layer, "qweight"), get_buffer(layer, "scales"), get_buffer(layer, "qzeros")
    tensors = {"qweight": qweight, "scales": scales, "zeros": qzeros, **({} if g_idx is None else {"g_idx": g_idx})}
    return PackedWeight(layout, tensors, get_buffer(layer, "bias"))


def _was_rewritten(layer: Any) -> bool:
    """exllama's `post_init` reorders `qweight` in place. After it, only the extension can read the layer."""
    return getattr(layer, "q4", None) is not None or getattr(layer, "q_handle", None) is not None


def _noting_reload(original: Function) -> Function:
    def load(self: Any, *args: Any, **kwargs: Any) -> Any:
        note_reload(self)
        return original(self, *args, **kwargs)

    return load
