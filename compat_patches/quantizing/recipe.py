"""What to make of a model's layers. The names are those of a GPTQ checkpoint's config."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..formats import GptqLayout


class Recipe(NamedTuple):
    bits: int
    group_size: int  # or -1, for one group of all the inputs
    sym: bool = True
    desc_act: bool = False  # whether groups are formed in the order of solving, which takes a g_idx to run
    damp_percent: float = 0.1
    zero_offset: int = 1  # what the format subtracts from each zero point
    true_sequential: bool = True
    modules_in_block_to_quantize: Sequence[Sequence[str]] | None = None
    width_multiple: int = 1  # a layer stays dense unless both of its widths are multiples of this

    def layout(self, inputs: int, outputs: int) -> GptqLayout:
        group_size = inputs if self.group_size == -1 else min(self.group_size, inputs)
        return GptqLayout(self.bits, inputs, outputs, group_size, self.zero_offset)
