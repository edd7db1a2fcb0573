"""One call of `generate`: it hands the steps of transformers' loop to the model's runner."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from transformers import LogitsProcessorList, StoppingCriteriaList

from compat_patches.decoding.batch import Batch
from compat_patches.decoding.payoff import Outlook
from compat_patches.decoding.runner import Runner
from compat_patches.graphs.code import is_foreign
from compat_patches.graphs.guard import Uncapturable
from compat_patches.graphs.shadow import modules_outside_experts
from compat_patches.layers.known_code import only_computes

from ..._shared.scoped import setting
from . import context, inputs
from .cache_adapter import AttachedCache
from .forward import Loop, known_loop
from .frontend import PACKAGES, TransformersFrontend
from .guesses import TokenGuesser, with_a_watcher
from .sampling import without_a_sort

_BETWEEN_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_has_unfinished_sequences")
_ENDING_AT_A_KNOWN_LENGTH = ("MaxLengthCriteria", "EosTokenCriteria")


class _WatchedCriteria(StoppingCriteriaList):
    """The loop asks its stopping criteria as soon as it has chosen a token, and then waits for their answer."""

    def __init__(self, criteria: Any, on_new_token: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__(criteria)
        self._criteria, self._on_new_token = criteria, on_new_token

    def __call__(self, text: Any, *args: Any, **kwargs: Any) -> Any:
        verdict = self._criteria(text, *args, **kwargs)
        self._on_new_token(text, verdict)
        return verdict


class GenerateCall:
    """Stands in for the model inside transformers' loop, and differs from it only in how it runs a decoding step."""

    def __init__(self, model: Any, runner: Runner, loop_arguments: Mapping[str, Any]) -> None:
        assert isinstance(runner.frontend, TransformersFrontend)
        self._model, self._frontend, self._arguments = model, runner.frontend, loop_arguments
        self._cache: AttachedCache | None = None
        self._next: Batch | None = None  # a guess at the next step's inputs, still with this step's tokens
        self._guess: Batch | None = None  # the inputs of a step that was started ahead
        self._awaits_prefill = not hasattr(model, "_prefill")  # transformers 5 runs that on the model itself
        # Then its steps are plain calls of the model, whose decoder may still have a graph of its own.
        self._is_passed_on = not only_computes(model)
        self._outlook, self._turns = outlook_of(loop_arguments), runner.turns
        self.most_steps = self._outlook.at_most
        self._loop: Loop | None = None  # of those calls
        self._is_fused = runner.options.fuse
        self._may_run_ahead = not _is_foreign_after_criteria(model, loop_arguments)
        self._has_callbacks = has_callbacks(model, loop_arguments)
        self._guesser: TokenGuesser | None = None
        self._session = runner.session(model, self._has_callbacks, follows_prefill=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _optimize_model_for_decode(self) -> Any:
        """transformers 5 switches its dense experts' kernel here. With thousands of packed ones, that takes 0.1 s."""
        if getattr(self._model.config.get_text_config(), "_experts_implementation", None) == "eager":
            return self._model._optimize_model_for_decode()  # it has nothing to switch
        modules = (module for _, module in modules_outside_experts(self._model) if not isinstance(module, nn.Conv1d))
        tensors = [each for module in modules for each in module._parameters.values()]
        has_dense_experts = any(each is not None and each.dim() == 3 for each in tensors)
        return self._model._optimize_model_for_decode() if has_dense_experts else nullcontext()

    def __enter__(self) -> GenerateCall:
        self._await_turn()
        return self

    def __exit__(self, *failure: object) -> None:
        self._session.__exit__()
        self._turns.leave()
        if self._loop is not None:
            self._loop.close()
        if self._cache is not None:
            self._cache.detach()

    def loop_arguments(self) -> dict[str, Any]:
        """Those that the loop is to get in place of the caller's."""
        processors, criteria = self._arguments["logits_processor"], self._arguments["stopping_criteria"]
        if self._is_fused and type(processors) is LogitsProcessorList:
            self._start_guessing()
            processors = with_a_watcher(without_a_sort(processors), self._guess_ahead)
        criteria = _WatchedCriteria(criteria, self._after_criteria)
        return {"self": self, "logits_processor": processors, "stopping_criteria": criteria}

    def __call__(self, **given: Any) -> Any:
        logits = None
        if self._guess is None:
            self._await_turn()
        if not self._awaits_prefill and not self._is_passed_on:
            try:
                logits = self._replay(given)
            except Uncapturable as refusal:
                self._session.cancel()
                self._session.note_eager(refusal.reason)
                has_cache = any(given.get(name) is not None for name in inputs.CACHE_NAMES)
                self._is_passed_on = has_cache and not self._arguments.get("synced_gpus")
            self._outlook = Outlook(self._outlook.at_least - 1, self._outlook.at_most - 1)
        if logits is not None and self._cache is not None:
            return self._frontend.output(logits, self._cache.cache)
        if self._cache is not None:
            self._cache.release()
        is_bypassed = not self._awaits_prefill and not self._is_passed_on  # what this runner has judged is settled
        # The adapter would keep each layer's old tensors alive while the eager step makes new ones.
        self._awaits_prefill, self._cache, self._next = False, None, None
        with setting(context.is_bypassed, is_bypassed), setting(known_loop, self._loop_over(given)):
            return self._model(**given)

    def _loop_over(self, given: dict[str, Any]) -> Loop | None:
        """Saves the decoder a check at each step, if only known code runs between them."""
        cache = next((given[name] for name in inputs.CACHE_NAMES if given.get(name) is not None), None)
        if self._loop is None and self._is_passed_on and cache is not None and not self._has_callbacks:
            self._has_callbacks = is_foreign_around_decoder(self._model)
            self._loop = None if self._has_callbacks else Loop(cache, self._outlook)
        return self._loop

    def _await_turn(self) -> None:
        if self._has_callbacks:  # which might sleep or wait, and hold up the other threads
            self._turns.leave()
        else:
            self._turns.before_step(self._session.let_go)

    def _attach(self, cache: Any, argument: str) -> AttachedCache:
        return AttachedCache(cache, argument, self._model.config)

    def _is_a_step(self, given: dict[str, Any]) -> bool:
        """Phi-3 reads its whole text again when it outgrows its short context."""
        return inputs.is_one_token(given)

    def _replay(self, given: dict[str, Any]) -> Tensor | None:
        """None for a step that must run eagerly, though the next may not."""
        session, guess, self._guess = self._session, self._guess, None
        if self._arguments.get("synced_gpus"):
            raise Uncapturable("several processes generate in step")
        argument = inputs.cache_argument(given)
        if not self._is_a_step(given):
            session.cancel()
            return None
        if self._cache is None or not self._cache.is_attached(given[argument]):
            session.cancel()
            self._cache = guess = None
            self._cache = self._attach(given[argument], argument)
        batch = inputs.batch_of(given, self._cache.lengths)
        session.outlook, self._cache.steps_left = self._outlook, int(self._outlook.at_most)
        if guess is None or not inputs.are_equal(guess, batch):
            if guess is not None:  # first we stop guessing the token, and then the rest
                self._may_run_ahead, self._guesser = self._guesser is not None, None
            if not session.start(batch, self._cache):
                return None
        self._next = inputs.following(batch) if self._may_run_ahead and inputs.is_one_token(given) else None
        return session.finish()

    def _start_guessing(self) -> None:
        if self._may_run_ahead and not is_foreign([*self._arguments["stopping_criteria"]], PACKAGES):
            self._guesser = TokenGuesser(self._arguments)

    def _guess_ahead(self, scores: Tensor) -> None:
        if self._next is not None and self._guesser is not None:
            self._await_turn()  # first, since another thread may draw random numbers
            if (tokens := self._guesser.guess(scores)) is not None:
                self._run_ahead(tokens)

    def _after_criteria(self, text: Tensor, has_ended: Tensor) -> None:
        self._run_ahead(text)
        if self._guesser is not None:
            self._guesser.note_endings(has_ended)

    def _run_ahead(self, text: Tensor) -> None:
        """Starts the next step on a guess of its inputs, so that the GPU works while the loop prepares them."""
        cache, guess, self._next = self._cache, self._next, None
        if guess and cache and self._outlook.at_most > 0 and cache.has_room() and cache.is_attached(cache.cache):
            self._await_turn()
            guess = guess._replace(tokens=text[:, -1:])
            self._guess = guess if self._session.start_ahead(guess, cache) else None


def has_callbacks(model: Any, loop_arguments: Mapping[str, Any]) -> bool:
    """The user's own code may change the model or the cache between two steps. transformers' does not."""
    callbacks = [*loop_arguments["logits_processor"], *loop_arguments["stopping_criteria"]]
    return _is_foreign_after_criteria(model, loop_arguments) or is_foreign(callbacks, PACKAGES)


def is_foreign_around_decoder(model: Any, *callbacks: object) -> bool:
    """TRL and accelerate give a model a `forward` of their own, which changes nothing in it."""
    packages = PACKAGES._replace(trusted=(*PACKAGES.trusted, "trl"))
    parts = (model, *model.children())
    code = [[each.forward, each._forward_hooks, each._forward_pre_hooks] for each in parts]
    return is_foreign([code, callbacks], packages)


def _is_foreign_after_criteria(model: Any, loop_arguments: Mapping[str, Any]) -> bool:
    return is_foreign([loop_arguments.get("streamer"), *(getattr(model, name) for name in _BETWEEN_STEPS)], PACKAGES)


def outlook_of(loop_arguments: Mapping[str, Any]) -> Outlook:
    """The prefill gives the first token, and each step one more."""
    config, criteria = loop_arguments["generation_config"], loop_arguments["stopping_criteria"]
    done = loop_arguments["input_ids"].shape[-1] + 1
    kinds = {type(criterion).__name__ for criterion in criteria}
    shortest = (config.min_length or 0) if "EosTokenCriteria" in kinds else config.max_length
    return Outlook(shortest - done if kinds.issubset(_ENDING_AT_A_KNOWN_LENGTH) else 1, config.max_length - done)
