"""Runs `Linear4bit` and `Linear8bitLt` on our kernels, which read bitsandbytes' tensors where they are.

The classes stay, since scripts and PEFT test for them. So do quantizing, saving and merging.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from compat_patches.editor import Editor, Function
from compat_patches.engine.messages import latest_note
from compat_patches.formats import PackedWeight
from compat_patches.formats.bitsandbytes import BnbInt8Layout, BnbLayout
from compat_patches.kernels import describe_back_end
from compat_patches.layers.borrowed import borrowed_forward
from compat_patches.layers.functional import quantized_linear
from compat_patches.layers.tracing import is_compiling
from compat_patches.record import Unrecognised

from .._shared.kernel_choice import offer_kernels

_HALVES = (torch.float16, torch.bfloat16)
_CAN_COMPILE_FOUR_BITS = torch.__version__ >= "2.8"  # before, dynamo takes a `Params4bit` for no tensor


def replace_four_bits(module: ModuleType, editor: Editor) -> None:
    if (recover_state := getattr(module, "fix_4bit_weight_quant_state_from_module", None)) is None:
        raise Unrecognised(f"{module.__name__} has no fix_4bit_weight_quant_state_from_module")

    def layer_forward(original: Function) -> Function:
        def forward(self: Any, x: Tensor) -> Any:
            if not _CAN_COMPILE_FOUR_BITS and is_compiling():
                return original(self, x)
            if getattr(self.weight, "quant_state", None) is None:  # FSDP has put a view of its flat storage there
                recover_state(self)
            if not self.compute_type_is_set and x.dtype is not torch.float16:  # for float16 it only warns of its speed
                self.set_compute_type(x)
                self.compute_type_is_set = True
            out = borrowed_forward(self, x)
            if out is None:
                return original(self, x)
            if not self.compute_type_is_set:
                self.compute_type_is_set = True
            return out

        return forward

    _borrow(editor, "Linear4bit", layer_forward, _FourBits)


def replace_eight_bits(module: ModuleType, editor: Editor) -> None:
    def layer_forward(original: Function) -> Function:
        def forward(self: Any, x: Tensor) -> Any:
            if self.weight.CB is not None:
                self.init_8bit_state()
            out = borrowed_forward(self, x)
            if out is None and type(x) is Tensor and x.is_cpu and x.is_floating_point():
                weight = self.packed_weight()  # plain torch, so that the CPU does not round the input either
                out = None if weight is None else quantized_linear(x, weight)
            return original(self, x) if out is None else out

        return forward

    _borrow(editor, "Linear8bitLt", layer_forward, _EightBits)


def _borrow(editor: Editor, name: str, layer_forward: Function, methods: type) -> None:
    offer_kernels(editor)
    editor.remark = lambda: _describe(editor.kernels)
    editor.wrap(f"{name}.forward", layer_forward, ("self", "x"))
    for method in ("packed_weight", "kernel_dtype", "weight_state"):
        editor.add(f"{name}.{method}", getattr(methods, method))


def _describe(preference: str) -> str:
    back_end = describe_back_end(preference) if torch.cuda.is_available() else "its kernels need a GPU"
    return "; ".join(filter(None, [back_end, latest_note("borrowed")]))


class _FourBits:
    """The methods that `Linear4bit` gains."""

    def packed_weight(self: Any) -> PackedWeight | None:
        state = _quant_state(self)
        if state is None or state.quant_type not in ("nf4", "fp4") or getattr(state, "packing_format_for_cpu", False):
            return None
        if tuple(state.shape) != (self.out_features, self.in_features):  # it takes a transposed weight too
            return None
        return _if_it_fits(four_bit_weight(self.weight, state, self.bias))

    def kernel_dtype(self: Any, dtype: torch.dtype) -> torch.dtype | None:
        """Our sums are float32 anyway, so a 16-bit input need not be widened for them."""
        if self.compute_dtype in _HALVES:
            return self.compute_dtype  # type: ignore[no-any-return]
        return dtype if dtype in _HALVES and self.compute_dtype in (None, torch.float32) else None

    def weight_state(self: Any) -> list[Any]:
        if (state := _quant_state(self)) is None:
            return []
        is_repacked, nested = vars(state).get("packing_format_for_cpu"), state.state2
        view = vars(self).get("weight")  # FSDP may put its own there, as a plain attribute
        own = [view, self.compute_dtype, state.quant_type, state.blocksize, state.shape, is_repacked, state.absmax]
        return own if nested is None else [*own, state.offset, nested.blocksize, nested.code, nested.absmax]


class _EightBits:
    """The methods that `Linear8bitLt` gains."""

    def packed_weight(self: Any) -> PackedWeight | None:
        has_fp16_weights, codes, scales = _EightBits.weight_state(self)
        if has_fp16_weights or codes is None or scales is None:
            return None
        layout = BnbInt8Layout(8, self.in_features, self.out_features, self.in_features, block_rows=1)
        return _if_it_fits(PackedWeight(layout, {"codes": codes, "scales": scales}, self.bias))

    def kernel_dtype(self: Any, dtype: torch.dtype) -> torch.dtype | None:
        if dtype is torch.float32 and torch.is_autocast_enabled():  # as after `prepare_model_for_kbit_training`
            return torch.get_autocast_dtype("cuda")
        return dtype if dtype in _HALVES else None

    def weight_state(self: Any) -> list[Any]:
        """A new weight holds its codes and scales until its first call, and then the layer's `state` does."""
        weight = self.weight
        holder = self.state if getattr(weight, "CB", None) is None else weight
        return [self.state.has_fp16_weights, holder.CB, holder.SCB]


def four_bit_weight(codes: Tensor, state: Any, bias: Tensor | None = None) -> PackedWeight:
    tensors, nested = {"codes": codes, "absmax": state.absmax}, state.state2
    if nested is not None:
        tensors.update({"nested_table": nested.code, "nested_absmax": nested.absmax, "nested_offset": state.offset})
    layout = BnbLayout(
        *(4, state.shape[1], state.shape[0], state.blocksize),
        is_nf4=int(state.quant_type == "nf4"),
        nested_size=0 if nested is None else nested.blocksize,
        storage_bytes=codes.element_size(),
    )
    return PackedWeight(layout, tensors, bias)


def _quant_state(layer: Any) -> Any:
    state = getattr(layer.weight, "quant_state", None)
    return layer.quant_state if state is None else state


def _if_it_fits(weight: PackedWeight) -> PackedWeight | None:
    """What does not fit is left to bitsandbytes, to run or to refuse."""
    if not is_compiling():
        try:
            weight.check()
        except (ValueError, TypeError, RuntimeError):
            return None
    return weight
