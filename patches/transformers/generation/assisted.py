"""Prompt lookup and assistants. Their loop verifies several tokens in a step, and crops the cache after each."""

from __future__ import annotations

from contextlib import ExitStack
from types import MethodType
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from compat_patches.graphs.guard import Uncapturable

from ..._shared.scoped import substituted
from . import inputs
from .call import GenerateCall
from .lookup import Lookup

_KEPT_LOGITS = ("logits_to_keep", "num_logits_to_keep")


class AssistedCall(GenerateCall):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._awaits_prefill, self._restoring, self._lookup = True, ExitStack(), Lookup(self._arguments)
        self._outlook = self._outlook._replace(at_least=1)  # most steps may take several tokens
        if not self._has_callbacks:
            self.device = self._model.device  # which searches the model, three times in each step

    def __exit__(self, *failure: object) -> None:
        with self._restoring:
            self._follow_crop()
            super().__exit__()

    def loop_arguments(self) -> dict[str, Any]:
        cache = next(
            (each for each in map(self._arguments["model_kwargs"].get, inputs.CACHE_NAMES) if each is not None), None
        )
        if type(cache) is not DynamicCache:
            return {}
        if not self._has_callbacks:
            self._restoring.enter_context(substituted(cache, crop=MethodType(_crop, cache)))
        self._join_drafter(self._arguments.get("candidate_generator"))  # transformers 4.46 has made it already
        if self._is_fused:
            self._start_guessing()
        return {"self": self}

    def _get_candidate_generator(self, *args: Any, **kwargs: Any) -> Any:
        return self._join_drafter(self._model._get_candidate_generator(*args, **kwargs))

    def _join_drafter(self, drafter: Any) -> Any:
        if not self._has_callbacks:
            self._restoring.enter_context(self._lookup.taking_over(drafter, self._takes_a_draft))
        return drafter

    def _takes_a_draft(self, text: Tensor) -> bool:
        if self._lookup.is_resting:
            self._follow_crop()
            self._run_ahead(text)
        return not self._lookup.is_resting and self._guess is None

    def _is_a_step(self, given: dict[str, Any]) -> bool:
        return isinstance(tokens := given.get("input_ids"), Tensor) and tokens.dim() == 2

    def _replay(self, given: dict[str, Any]) -> Tensor | None:
        """The loop takes the logits that it wants from the end, so one graph may give all."""
        self._follow_crop()
        logits = super()._replay({name: value for name, value in given.items() if name not in _KEPT_LOGITS})
        if self._session.refusal:  # the decoder alone may still get a graph
            raise Uncapturable(*self._session.refusal)
        if logits is not None and self._lookup.is_resting:
            self._guess_ahead(logits[:, -1])
        return logits

    def _follow_crop(self) -> None:
        cache = self._cache
        if cache is not None and not self._has_callbacks and not cache.is_attached(cache.cache):
            cache.follow_crop()


def _crop(cache: DynamicCache, count: int | Tensor) -> None:
    """The loop may pass a number on the GPU, for which each layer would wait three times."""
    DynamicCache.crop(cache, int(count))
