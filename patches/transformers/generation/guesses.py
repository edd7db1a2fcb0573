"""Guesses the token that transformers' loop is about to choose, so that the next step can start before it has.

The loop takes some thirty small kernels for that. It still runs them, beside that step. A wrong guess costs only time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor

from compat_patches.kernels.interface import Unavailable
from compat_patches.kernels.triton.ops.best_tokens import best_tokens

_SELDOM_DECISIVE = (MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor)


class TokenGuesser:
    def __init__(self, loop_arguments: Mapping[str, Any]) -> None:
        config, text = loop_arguments["generation_config"], loop_arguments["input_ids"]
        pads = len(text) > 1 and any(hasattr(each, "eos_token_id") for each in loop_arguments["stopping_criteria"])
        self._pad = config._pad_token_tensor.to(text.device) if pads else None
        self._forced = torch.full((len(text),), -1, device=text.device)  # the padding, for a text that has ended
        self._generator = torch.Generator(text.device) if config.do_sample else None

    def note_endings(self, has_ended: Tensor) -> None:
        if self._pad is not None:
            self._forced = torch.where(has_ended, self._pad, self._forced)

    def guess(self, scores: Tensor) -> Tensor | None:
        """[sequences, 1] tokens. None if there can be no guess."""
        if scores.shape[:-1] != self._forced.shape or scores.device != self._forced.device:
            return None
        scores, noise = scores.float(), None
        if self._generator is not None:  # `torch.multinomial` is about to draw the same, from the user's generator
            state = torch.cuda.get_rng_state(scores.device) if scores.is_cuda else torch.get_rng_state()
            noise = scores.new_empty(scores.shape).exponential_(generator=self._generator.set_state(state))
        try:
            return best_tokens(scores, 1, noise, self._forced)[1]
        except Unavailable:
            return None


def with_a_watcher(processors: Any, on_scores: Callable[[Tensor], None]) -> Any:
    """`on_scores` is given them as soon as they are as good as final."""
    place = len(processors)
    while place and type(processors[place - 1]) in _SELDOM_DECISIVE:
        place -= 1
    return LogitsProcessorList([*processors[:place], _Watcher(on_scores), *processors[place:]])


class _Watcher:
    def __init__(self, on_scores: Callable[[Tensor], None]) -> None:
        self._on_scores = on_scores

    def __call__(self, text: Tensor, scores: Tensor) -> Tensor:
        self._on_scores(scores)
        return scores
