"""One call of `generate`: which of its steps replay a graph, and which run the model as usual."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from compat_patches.engine.messages import note, warn_once
from compat_patches.layers.binding import Transient
from compat_patches.passes.model_state import ModelState, has_global_hooks
from compat_patches.passes.shadow import modules_outside_experts
from compat_patches.passes.supervisor import Uncapturable

from .caches import LentCache
from .inputs import StepInputs
from .step import Disagreement, Step, state_of

_MOST_GRAPHS = 8  # for one model. Each batch size has its own
_FEW_TOKENS = 16  # a capture takes about as long as this many eager steps
_MOST_PROOFS = 3  # a near tie in an MoE router can spoil one


class _Refusal(NamedTuple):
    """Kept like a graph, so that each call does not try again."""

    reason: str
    state: ModelState


class Graphs(Transient):
    """A model's captured steps, as an attribute of it. A call takes one out while it runs, so threads share none."""

    def __init__(self, installation: object) -> None:
        self.installation, self.is_new = installation, True
        self._lock = threading.Lock()
        self._kept: list[tuple[object, Step | _Refusal]] = []  # the most recently used last

    def take(self, key: object) -> Step | _Refusal | None:
        with self._lock:
            self._kept = [(its_key, found) for its_key, found in self._kept if found.state.is_alive()]
            place = next((place for place, (its_key, _) in enumerate(self._kept) if its_key == key), None)
            found = None if place is None else self._kept.pop(place)[1]
        return found if found is not None and found.state.is_current() else None

    def keep(self, key: object, found: Step | _Refusal) -> None:
        with self._lock:
            self._kept = [*self._kept, (key, found)][-_MOST_GRAPHS:]


class _WatchedCriteria(StoppingCriteriaList):
    """The loop asks its stopping criteria as soon as it has chosen a token, and then waits for their answer."""

    def __init__(self, criteria: Any, on_new_token: Callable[[Tensor], None]) -> None:
        super().__init__(criteria)
        self._criteria, self._on_new_token = criteria, on_new_token

    def __call__(self, text: Any, *args: Any, **kwargs: Any) -> Any:
        verdict = self._criteria(text, *args, **kwargs)
        self._on_new_token(text)
        return verdict


class GenerateCall:
    """Stands in for the model inside transformers' loop, and differs from it only in how it runs a decoding step."""

    def __init__(self, model: Any, loop_arguments: Mapping[str, Any], installation: object) -> None:
        graphs = vars(model).get("_decoding_graphs")
        if graphs is None or graphs.installation is not installation:
            graphs = vars(model)["_decoding_graphs"] = Graphs(installation)
        self._model, self._graphs, self._arguments = model, graphs, loop_arguments
        self._step: Step | None = None
        self._cache: LentCache | None = None
        self._tokens_left = loop_arguments["generation_config"].max_length - loop_arguments["input_ids"].shape[-1]
        self._is_worth_a_capture = graphs.is_new or self._tokens_left > _FEW_TOKENS
        self._awaits_prompt = not hasattr(model, "_prefill")  # transformers 5 runs the prompt on the model itself
        self._is_eager, self._failed_proofs, self._may_capture = False, 0, True

        # The user's own code may change the model between two steps. transformers' does not.
        callbacks = [*loop_arguments["logits_processor"], *loop_arguments["stopping_criteria"]]
        self._has_own_streamer = _is_users(loop_arguments.get("streamer"))
        self._checks_each_step = self._has_own_streamer or any(map(_is_users, callbacks))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _optimize_model_for_decode(self) -> Any:
        """transformers 5 switches its dense experts' kernel here. With thousands of packed ones, that takes 0.1 s."""
        tensors = [each for _, module in modules_outside_experts(self._model) for each in module._parameters.values()]
        has_dense_experts = any(each is not None and each.dim() == 3 for each in tensors)
        return self._model._optimize_model_for_decode() if has_dense_experts else nullcontext()

    def __enter__(self) -> GenerateCall:
        return self

    def __exit__(self, *failure: object) -> None:
        self._put_step_back()
        if self._cache is not None:
            with suppress(torch.cuda.OutOfMemoryError):  # the cache is right without this, only larger
                self._cache.hand_back()

    def stopping_criteria(self) -> Any:
        """For the loop. A streamer is called after them, so with one of the user's own, no step may begin there."""
        criteria = self._arguments["stopping_criteria"]
        return criteria if self._has_own_streamer else _WatchedCriteria(criteria, self._run_ahead)

    def _run_ahead(self, text: Tensor) -> None:
        step, cache, is_last = self._step, self._cache, text.shape[1] >= self._arguments["generation_config"].max_length
        if step and cache and not is_last and step.state.is_alive() and cache.still_lends(cache.cache):
            step.run_ahead(text[:, -1:], cache)

    def __call__(self, **inputs: Any) -> Any:
        self._tokens_left -= 1
        if self._step is not None:
            self._step.catch_up(inputs)
        if self._awaits_prompt or self._is_eager:
            self._awaits_prompt = False
            return self._model(**inputs)
        try:
            output = self._replay(inputs)
            if output is not None:
                return output
        except Uncapturable as reason:
            self._go_eager(str(reason))
        except torch.cuda.OutOfMemoryError:
            self._go_eager("the GPU has too little memory for a graph")
            warn_once("generate goes on without a CUDA graph, because the GPU has too little memory for one.")
        return self._model(**inputs)

    def _replay(self, given: dict[str, Any]) -> Any:
        """None for a step that must run eagerly, though the next may not."""
        if self._arguments.get("synced_gpus"):
            raise Uncapturable("several processes generate in step")
        inputs = StepInputs(given)
        if not inputs.is_one_token:  # Phi-3 reads its whole text again when it outgrows its short context
            return None
        if self._cache is None or not self._cache.still_lends(inputs.cache):
            self._cache = LentCache(inputs.cache, self._model.config)
        inputs.check_mask(self._cache.position)

        if self._step is None or self._step.key != inputs.key:
            self._put_step_back()
            found = self._graphs.take(inputs.key)
            if found is None:
                return self._capture(inputs, self._cache)
            if isinstance(found, _Refusal):
                self._graphs.keep(inputs.key, found)
                raise Uncapturable(found.reason)
            self._step = found
            note("generate", "generate replayed its decoding step as a CUDA graph")

        step = self._step
        if step.state.is_alive():
            step.replay(inputs, self._cache, self._tokens_left)
            # The GPU is busy now, so this check is free. A step that is not committed has changed nothing.
            if not self._checks_each_step or step.state.is_current():
                return step.commit(inputs, self._cache)
        self._step = None
        raise Uncapturable("the model changed during the call")

    def _capture(self, inputs: StepInputs, cache: LentCache) -> Any:
        if has_global_hooks():
            raise Uncapturable("every module has a hook")
        if not self._is_worth_a_capture:
            raise Uncapturable(f"a new graph does not pay for {_FEW_TOKENS} tokens or fewer")
        if not self._may_capture:
            raise Uncapturable("the shapes of its inputs change from step to step")
        self._graphs.is_new = False
        try:
            self._step = Step(self._model, inputs, cache, self._tokens_left)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            self._failed_proofs += 1
            if isinstance(error, Disagreement) and self._failed_proofs < _MOST_PROOFS:
                return None
            reason = str(error).strip().partition("\n")[0]
            if not isinstance(error, Uncapturable):
                reason = f"capturing its step failed with {type(error).__name__}: {reason}"
                warn_once(f"generate goes on without a CUDA graph, because {reason}")
            self._graphs.keep(inputs.key, _Refusal(reason, state_of(self._model)))
            raise Uncapturable(reason) from None
        self._may_capture = False
        note("generate", "generate replayed its decoding step as a CUDA graph")
        return self._step.commit(inputs, cache)

    def _put_step_back(self) -> None:
        if self._step is not None:
            self._step.catch_up(None)
            self._graphs.keep(self._step.key, self._step)
            self._step = None

    def _go_eager(self, reason: str) -> None:
        self._put_step_back()
        self._is_eager, self._cache = True, None
        note("generate", f"generate ran eagerly, because {reason}")


def _is_users(callback: object) -> bool:
    return callback is not None and not type(callback).__module__.startswith("transformers.")
