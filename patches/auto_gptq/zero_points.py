"""auto-gptq packs `zero - 1` without a mask, so a zero point of 0 sets every higher bit of its word."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch import Tensor

from compat_patches.editor import Editor, Function
from compat_patches.formats import GptqLayout


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("QuantLinear.pack", _within_each_field, ("self", "linear", "scales", "zeros"))


def _within_each_field(original: Function) -> Function:
    def pack(self: Any, linear: Any, scales: Tensor, zeros: Tensor, *args: Any, **kwargs: Any) -> None:
        layout = GptqLayout(self.bits, self.infeatures, self.outfeatures, self.group_size, zero_offset=1)
        words = layout.pack_zeros(zeros.T)  # first, since upstream may subtract in place
        original(self, linear, scales, zeros, *args, **kwargs)
        self.qzeros = words.to(self.qzeros.device)

    return pack
