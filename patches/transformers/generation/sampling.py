"""Top-p after top-k, without sorting the vocabulary. The draw itself stays transformers', so a seed keeps its text."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from compat_patches.graphs.code import is_foreign
from compat_patches.kernels.interface import Unavailable
from compat_patches.kernels.triton.ops.nucleus import MOST_K, nucleus

from .frontend import PACKAGES

_NARROWEST = 4097  # tokens. Up to here torch's sort is quick, and on a GPU it may put equal scores in any order


class _TopKThenTopP:
    def __init__(self, top_k: Any, top_p: Any) -> None:
        self._top_k, self._top_p = top_k, top_p

    def __call__(self, text: Tensor, scores: Tensor) -> Tensor:
        top_k, top_p = self._top_k, self._top_p
        if scores.dtype is torch.float32 and scores.shape[1] >= _NARROWEST and top_k.top_k <= MOST_K:
            try:
                return nucleus(scores, top_k.top_k, top_p.top_p, top_p.min_tokens_to_keep)
            except Unavailable:
                pass
        return top_p(text, top_k(text, scores))  # type: ignore[no-any-return]


def without_a_sort(processors: Any) -> Any:
    for place, pair in enumerate(zip(processors, processors[1:])):
        is_the_pair = tuple(map(type, pair)) == (TopKLogitsWarper, TopPLogitsWarper) and not is_foreign(pair, PACKAGES)
        if is_the_pair and all(each.filter_value == -math.inf for each in pair):
            return LogitsProcessorList([*processors[:place], _TopKThenTopP(*pair), *processors[place + 2 :]])
    return processors
