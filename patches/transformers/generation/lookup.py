"""Prompt lookup's drafts. They are looked for on the host, and held back for as long as they would be rejected."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

from compat_patches.graphs.code import is_foreign

from ..._shared.scoped import substituted
from .frontend import PACKAGES

PATIENCE = 4  # the drafts in a row that may be missing, or wrong from their first token
RESTING_STRIDE = 4  # tokens between the searches after that, since the host has little time to spare in a step
# With only these, a greedy text is the same whatever is drafted.
_WITHOUT_MEMORY = (
    *(transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor),
    *(transformers.RepetitionPenaltyLogitsProcessor, transformers.NoRepeatNGramLogitsProcessor),
    *(transformers.MaxLengthCriteria, transformers.EosTokenCriteria),
)


class Lookup:
    """A draft of nine tokens takes a fifth longer than one token, and the GPU idles while the loop judges it."""

    def __init__(self, loop_arguments: Mapping[str, Any]) -> None:
        parts = [*loop_arguments["logits_processor"], *loop_arguments["stopping_criteria"]]
        is_greedy = not loop_arguments["generation_config"].do_sample  # a seed's text depends on the drafts
        self._is_free = is_greedy and all(type(each) in _WITHOUT_MEMORY for each in parts)
        self._misses, self._expected = 0, (0, -1)  # the last draft's place in the text, and its first token

    @property
    def is_resting(self) -> bool:
        return self._is_free and self._misses >= PATIENCE

    def taking_over(self, drafter: Any, takes_a_draft: Callable[[Tensor], bool]) -> AbstractContextManager[None]:
        """`takes_a_draft(text)` is asked before each step. It may say no only at rest, or just after."""
        if type(drafter) is not PromptLookupCandidateGenerator or is_foreign(drafter.get_candidates, PACKAGES):
            return nullcontext()
        if getattr(drafter, "logits_processor", None) and not self._is_free:  # which vets each draft, on the GPU
            return nullcontext()
        on_host: Any = copy.copy(drafter)
        on_host.logits_processor = None
        on_host.eos_token_id = None if drafter.eos_token_id is None else drafter.eos_token_id.cpu()

        def get_candidates(text: Tensor) -> tuple[Tensor, None]:
            draft = text[:, :0]
            if not self.is_resting or text.shape[1] >= self._expected[0] + RESTING_STRIDE:
                own = text.cpu()
                draft = on_host.get_candidates(own)[0][:, own.shape[1] :]
                self._note(own, draft)
            return torch.cat([text, draft.to(text.device)], 1) if takes_a_draft(text) and draft.numel() else text, None

        return substituted(drafter, get_candidates=get_candidates)

    def _note(self, text: Tensor, draft: Tensor) -> None:
        place, token = self._expected
        self._misses = 0 if int(text[0, place]) == token else self._misses + 1
        self._expected = text.shape[1], int(draft[0, 0]) if draft.numel() else -1
