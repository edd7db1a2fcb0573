"""A model's graphs, and the session through which a loop runs steps on them.

    runner = Runner(frontend, options)
    with runner.session(model) as session:
        logits = session.forward(Batch(tokens, counts), cache)

A step takes any number of tokens for each sequence. A loop that has a faster eager step of its own, or that wants to
start a step before it needs the result, uses `start` and `finish`.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..engine.messages import summary_of, warn_once
from ..graphs.guard import Uncapturable
from ..graphs.reason import Reason
from ..graphs.shadow import modules_outside_experts
from ..kernels.interface import Unavailable
from . import eligibility
from .agreement import LogitsMismatch
from .batch import Batch
from .direct import DirectStep
from .eager import eager_logits
from .frontend import Frontend
from .idle_steps import IdleSteps
from .keys import completed, key_of
from .kv_cache import KVCache
from .payoff import Outlook, Payoff
from .prompts import LONGEST_PROMPT, host_bound_tokens, is_costly_to_double, padded_widths
from .status import Options, Status
from .step import Launch, Step
from .turns import Turns


class Runner:
    """One for each model. It does not keep the model alive, and several threads may have sessions at once."""

    def __init__(self, frontend: Frontend, options: Options, status: Status | None = None) -> None:
        self.frontend, self.options, self.status = frontend, options, status or Status()
        self.steps, self.payoff, self.prompt_payoff = IdleSteps(), Payoff(), Payoff(of_prompts=True)
        self.host_bound_tokens, self.turns = 0, Turns()

    def session(self, model: nn.Module, checks_each_step: bool = True, follows_prefill: bool = False) -> Session:
        """Without `checks_each_step`, the caller vouches that nothing changes the model or the cache between steps.

        With `follows_prefill`, the experts are taken on trust: that step has just checked them.
        """
        return Session(self, model, checks_each_step, follows_prefill)


class _Started(NamedTuple):
    launch: Launch
    batch: Batch
    cache: KVCache


class Session:
    """A context. It has the step that it last used to itself."""

    def __init__(self, runner: Runner, model: nn.Module, checks_each_step: bool, follows_prefill: bool) -> None:
        self._runner, self._model, self._checks_each_step = runner, model, checks_each_step
        self._follows_prefill, self._payoff = follows_prefill, runner.payoff
        self._checked: set[Step] = set()  # since the model could last have changed
        self._checks_later = False
        self.outlook = Outlook()  # the caller may say more
        self._key: Hashable = None  # of the last batch
        self._step: Step | None = None
        self.refusal: Reason | None = None  # why no step of that key can be replayed in this session
        self._started: _Started | None = None
        self._committed: KVCache | None = None  # whose recurrent states the step still has

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *failure: object) -> None:
        self.let_go()

    def let_go(self) -> None:
        """Leaves the step to other sessions. This one can go on later."""
        self.cancel()
        self._put_step_back()
        self._key = self._key if self.refusal else None

    def forward(self, batch: Batch, cache: KVCache) -> Tensor:
        """Appends the tokens to the cache. The [sequences, width, vocabulary] logits are the caller's own."""
        batch = completed(batch, cache)
        if (logits := self.replay(batch, cache)) is None:
            assert batch.counts is not None
            cache.reserve(batch.counts)
            logits = eager_logits(self._model, self._runner.frontend, batch, cache, appends=True)
            cache.advance(batch.counts)
        return logits

    def replay(self, batch: Batch, cache: KVCache) -> Tensor | None:
        """As `forward`, but None if the step must run eagerly. A steady model is checked while the GPU works."""
        for checks_later in (True, False) if self._runner.steps.is_steady else (False,):
            self._checks_later = checks_later
            if not self.start(batch, cache):
                return None
            if (logits := self.finish()) is not None:
                return logits
        return None

    def start(self, batch: Batch, cache: KVCache) -> bool:
        """Launches a replay, after a capture if need be. False if the step must run eagerly: the status says why."""
        self.cancel()
        self._payoff = self._runner.payoff if batch.tokens.shape[1] == 1 else self._runner.prompt_payoff
        if batch.padded_width is None and batch.tokens.shape[1] > LONGEST_PROMPT:
            return self.note_eager(Reason(f"its prompt has more than {LONGEST_PROMPT} tokens"))
        batch, key = self._padded(completed(batch, cache), cache)
        try:
            if key != self._key or (self._step and not self._step.state.is_alive()):
                self._look_up(key)
            elif self._checks_each_step:
                eligibility.check_surroundings()
            if reason := self.refusal or (None if self._step else self._capture(batch, cache)):
                return self.note_eager(reason)
            self._launch(batch, cache)
        except (Uncapturable, Unavailable) as refusal:
            self._put_step_back()
            self.refusal = _reason_in(refusal)
            return self.note_eager(self.refusal)
        except torch.cuda.OutOfMemoryError:
            self._step, self.refusal = None, Reason("the GPU has too little memory for a graph")
            self._runner.steps.clear()
            self._checked.clear()
            warn_once(f"Decoding goes on without a CUDA graph, because {self.refusal.text}.")
            return self.note_eager(self.refusal)
        return True

    def start_ahead(self, batch: Batch, cache: KVCache) -> bool:
        """For a guess at the next batch, which must be shaped like the last. It starts only what `cancel` can undo."""
        step = self._step
        if step is None or not step.may_be_discarded or not step.state.is_alive():
            return False
        try:
            self._launch(completed(batch, cache), cache)
        except (Uncapturable, torch.cuda.OutOfMemoryError):  # `start` will meet it too, and say so
            return False
        return True

    def finish(self) -> Tensor | None:
        """The started step's logits. None, with the cache as it was, if the model is no longer the one captured."""
        assert self._started is not None and self._step is not None
        (launch, batch, cache), step = self._started, self._step
        # The GPU is busy now, so this check is free.
        is_current = self._is_current(step)
        self.cancel()
        if self._checks_each_step:
            self._checked.clear()
        if not is_current:
            self._put_step_back()
            self._key, self._runner.steps.is_steady = None, False
            self.note_eager(Reason("the model changed during the call"))
            return None
        assert batch.counts is not None
        step.commit(batch.counts, cache)
        self._committed = cache
        self._payoff.replayed()
        self._runner.status.note(None, is_direct=isinstance(step, DirectStep))
        return launch.logits

    def cancel(self) -> None:
        """Leaves the cache as it was before the started step, if there is one."""
        if self._started is not None:
            self._started.launch.join()
            self._started = self._committed = None

    def forget_states(self) -> None:
        """Call after changing the cache's recurrent states, in a session that does not check each step."""
        self._committed = None

    def note_eager(self, reason: Reason) -> bool:
        self._committed = None
        if self._checks_each_step:
            self._checked.clear()
        self._runner.status.note(reason, decoding_steps=int(self._payoff is self._runner.payoff))
        return False

    def _is_current(self, step: Step) -> bool:
        # An eager prefill has checked the experts, but the caller's code may have run since.
        state, is_as_prefilled = step.state, self._follows_prefill and not self._checks_each_step
        checks_its_experts = is_as_prefilled or isinstance(step, DirectStep)
        if step not in self._checked and state.is_current() and (checks_its_experts or state.are_experts_current()):
            self._checked.add(step)
        return step in self._checked and state.is_alive()

    def _padded(self, batch: Batch, cache: KVCache) -> tuple[Batch, Hashable]:
        """For the narrowest graph that there is, or else for the widest that other steps are waiting for.

        Long prompts that keep coming get a graph of their own width, although a wider one serves them.
        """
        runner = self._runner
        if batch.tokens.shape[1] == 1 or batch.padded_width is not None:
            return batch, key_of(batch, cache, runner.frontend)
        if not runner.host_bound_tokens:
            runner.host_bound_tokens = host_bound_tokens(self._model, cache)
        batches = [batch._replace(padded_width=each) for each in padded_widths(batch, runner.host_bound_tokens)]
        choices = [(each, key_of(each, cache, runner.frontend)) for each in batches]
        ready = [each for each in choices if each[1] in runner.steps or (self._step and each[1] == self._key)]
        own, own_key = choices[0]
        is_wasteful = bool(ready) and ready[0][1] != own_key and is_costly_to_double(own)
        if is_wasteful and not self._payoff.objection(own_key, self.outlook):
            return own, own_key
        return (ready or [each for each in choices[::-1] if self._payoff.is_wanted(each[1])] or choices)[0]

    def _launch(self, batch: Batch, cache: KVCache) -> None:
        assert self._step is not None
        has_states = self._committed is cache and not self._checks_each_step
        self._started = _Started(self._step.launch(batch, cache, has_states), batch, cache)

    def _look_up(self, key: Hashable) -> None:
        self._put_step_back()
        self._key, self.refusal = key, None
        eligibility.check_surroundings()
        self._step = self._runner.steps.take(
            key, lambda step: (self._checks_later and step.may_be_discarded) or self._is_current(step)
        )
        if self._step is None and self._follows_prefill:  # for the true reason. A single step could not afford this
            self._runner.frontend.check(self._model)
            eligibility.check_modules(dict(modules_outside_experts(self._model)))

    def _capture(self, batch: Batch, cache: KVCache) -> Reason | None:
        """Why there is still no step, if so."""
        runner, frontend, model, payoff = self._runner, self._runner.frontend, self._model, self._payoff
        if objection := payoff.objection(self._key, self.outlook):
            return objection
        modules = dict(modules_outside_experts(model))
        try:
            frontend.check(model)
            devices = eligibility.check_modules(modules)
            code = eligibility.check_code(modules, frontend.cache_classes(cache), frontend)
            eligibility.check_kernels(modules, next(iter(cache.layers.values())).keys.dtype)
            if batch.tokens.shape[1] > 1:
                eligibility.check_several_tokens(model, modules, cache, frontend, runner.options.fuse)
        except Uncapturable:
            payoff.refused(self._key)
            raise
        try:
            step = (DirectStep if batch.padded_width == 0 else Step)(batch, cache, devices)
            step.capture(model, frontend, runner.options, code, runner.steps.pool, batch, cache)
        except Exception as error:
            if isinstance(error, Unavailable) and runner.options.fuse and batch.tokens.shape[1] == 1:
                # The modules' own code needs fewer kernels.
                runner.options = replace(runner.options, fuse=False)
                return self._capture(batch, cache)
            is_foreseen = isinstance(error, (Uncapturable, LogitsMismatch, Unavailable))
            reason = _reason_in(error) if is_foreseen else Reason(f"capturing its step failed with {summary_of(error)}")
            payoff.failed(self._key, reason, may_pass=not isinstance(error, (Uncapturable, Unavailable)))
            if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
                raise
            if not is_foreseen:
                warn_once(f"Decoding goes on without a CUDA graph for now, because {reason.text}")
            return reason
        payoff.captured(self._key)
        self._checked.add(step)
        self._step, runner.status.fused = step, step.fused
        return None

    def _put_step_back(self) -> None:
        step, self._step, self._committed = self._step, None, None
        if step is not None:
            self._runner.steps.keep(self._key, step)


def _reason_in(error: Exception) -> Reason:
    return error.reason if isinstance(error, Uncapturable) else Reason(str(error))
