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
from ..graphs.shadow import modules_outside_experts
from ..kernels.interface import Unavailable
from . import eligibility
from .agreement import LogitsMismatch
from .batch import Batch
from .eager import eager_logits
from .frontend import Frontend
from .idle_steps import IdleSteps
from .kv_cache import KVCache
from .payoff import Outlook, Payoff
from .status import Options, Status
from .step import Launch, Step


class Runner:
    """One for each model. It does not keep the model alive, and several threads may have sessions at once."""

    def __init__(self, frontend: Frontend, options: Options, status: Status | None = None) -> None:
        self.frontend, self.options, self.status = frontend, options, status or Status()
        self.steps, self.payoff = IdleSteps(), Payoff()

    def session(self, model: nn.Module, checks_each_step: bool = True) -> Session:
        """Without `checks_each_step`, the caller vouches that nothing changes the model or the cache between steps."""
        return Session(self, model, checks_each_step)


class _Started(NamedTuple):
    launch: Launch
    batch: Batch
    cache: KVCache


class Session:
    """A context. It has the step that it last used to itself."""

    def __init__(self, runner: Runner, model: nn.Module, checks_each_step: bool) -> None:
        self._runner, self._model, self._checks_each_step = runner, model, checks_each_step
        self.outlook = Outlook()  # the caller may say more
        self._key: Hashable = None  # of the last batch
        self._step: Step | None = None
        self._refusal: str | None = None  # why no step of that key can be replayed in this session
        self._started: _Started | None = None
        self._committed: KVCache | None = None  # whose recurrent states the step still has

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *failure: object) -> None:
        self.cancel()
        self._put_step_back()

    def forward(self, batch: Batch, cache: KVCache) -> Tensor:
        """Appends the tokens to the cache. The [sequences, width, vocabulary] logits are the caller's own."""
        batch = _completed(batch, cache)
        if not self.start(batch, cache) or (logits := self.finish()) is None:
            assert batch.counts is not None
            cache.reserve(batch.counts)
            logits = eager_logits(self._model, self._runner.frontend, batch, cache, appends=True)
            cache.advance(batch.counts)
        return logits

    def start(self, batch: Batch, cache: KVCache) -> bool:
        """Launches a replay, after a capture if need be. False if the step must run eagerly: the status says why."""
        self.cancel()
        batch = _completed(batch, cache)
        key = _key_of(batch, cache, self._runner.frontend)
        try:
            if key != self._key or (self._step and not self._step.state.is_alive()):
                self._look_up(key)
            elif self._checks_each_step:
                eligibility.check_surroundings()
            if reason := self._refusal or (None if self._step else self._capture(batch, cache)):
                return self.note_eager(reason)
            self._launch(batch, cache)
        except Uncapturable as refusal:
            self._put_step_back()
            self._refusal = str(refusal)
            return self.note_eager(self._refusal)
        except torch.cuda.OutOfMemoryError:
            self._step, self._refusal = None, "the GPU has too little memory for a graph"
            self._runner.steps.clear()
            warn_once(f"Decoding goes on without a CUDA graph, because {self._refusal}.")
            return self.note_eager(self._refusal)
        return True

    def start_ahead(self, batch: Batch, cache: KVCache) -> bool:
        """For a guess at the next batch, which must be shaped like the last. It starts only what `cancel` can undo."""
        step = self._step
        if step is None or not step.may_be_discarded or not step.state.is_alive():
            return False
        try:
            self._launch(_completed(batch, cache), cache)
        except (Uncapturable, torch.cuda.OutOfMemoryError):  # `start` will meet it too, and say so
            return False
        return True

    def finish(self) -> Tensor | None:
        """The started step's logits. None, with the cache as it was, if the model is no longer the one captured."""
        assert self._started is not None and self._step is not None
        (launch, batch, cache), step = self._started, self._step
        # The GPU is busy now, so this check is free.
        is_current = step.state.is_current() if self._checks_each_step else step.state.is_alive()
        self.cancel()
        if not is_current:
            self._put_step_back()
            self._key = None
            self.note_eager("the model changed during the call")
            return None
        assert batch.counts is not None
        step.commit(batch.counts, cache)
        self._committed = cache
        self._runner.payoff.replayed()
        self._runner.status.note(None)
        return launch.logits

    def cancel(self) -> None:
        """Leaves the cache as it was before the started step, if there is one."""
        if self._started is not None:
            self._started.launch.join()
            self._started = self._committed = None

    def note_eager(self, reason: str) -> bool:
        self._committed = None
        self._runner.status.note(reason)
        return False

    def _launch(self, batch: Batch, cache: KVCache) -> None:
        assert self._step is not None
        has_states = self._committed is cache and not self._checks_each_step
        self._started = _Started(self._step.launch(batch, cache, has_states), batch, cache)

    def _look_up(self, key: Hashable) -> None:
        self._put_step_back()
        self._key, self._refusal = key, None
        eligibility.check_surroundings()
        self._step = self._runner.steps.take(key)
        if self._step is None:
            self._runner.frontend.check(self._model)
            eligibility.check_modules(dict(modules_outside_experts(self._model)))

    def _capture(self, batch: Batch, cache: KVCache) -> str | None:
        """Why there is still no step, if so."""
        runner, frontend, model = self._runner, self._runner.frontend, self._model
        if objection := runner.payoff.objection(self._key, self.outlook):
            return objection
        modules = dict(modules_outside_experts(model))
        try:
            frontend.check(model)
            devices = eligibility.check_modules(modules)
            code = eligibility.check_code(modules, frontend.cache_classes(cache), frontend)
            eligibility.check_kernels(modules, next(iter(cache.layers.values())).keys.dtype)
            if cache.states() and batch.tokens.shape[1] > 1:
                raise Uncapturable("its recurrent state takes one token at a time")
        except Uncapturable:
            runner.payoff.refused(self._key)
            raise
        try:
            step = Step(batch, cache, devices)
            step.capture(model, frontend, runner.options, code, runner.steps.pool, batch, cache)
        except Exception as error:
            if isinstance(error, Unavailable) and runner.options.fuse:  # the modules' own code needs fewer kernels
                runner.options = replace(runner.options, fuse=False)
                return self._capture(batch, cache)
            is_foreseen = isinstance(error, (Uncapturable, LogitsMismatch, Unavailable))
            reason = str(error) if is_foreseen else f"capturing its step failed with {summary_of(error)}"
            runner.payoff.failed(self._key, reason, may_pass=not isinstance(error, (Uncapturable, Unavailable)))
            if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
                raise
            if not is_foreseen:
                warn_once(f"Decoding goes on without a CUDA graph for now, because {reason}")
            return reason
        runner.payoff.captured(self._key)
        self._step, runner.status.fused = step, step.fused
        return None

    def _put_step_back(self) -> None:
        step, self._step, self._committed = self._step, None, None
        if step is not None:
            self._runner.steps.keep(self._key, step)


def _completed(batch: Batch, cache: KVCache) -> Batch:
    """With its defaults filled in. The attention kernel trusts these sizes."""
    (sequences, width), lengths, mask = batch.tokens.shape, cache.lengths, batch.mask
    counts = [width] * sequences if batch.counts is None else batch.counts
    if not sequences == len(lengths) == len(counts) or min(counts) < 0 or max(counts) > width:
        raise ValueError(f"{sequences} rows of {width} tokens cannot add {list(counts)} to {len(lengths)} sequences.")
    if mask is not None and (len(mask) != sequences or mask.shape[1] < max(map(sum, zip(lengths, counts)))):
        raise ValueError(f"A mask of {tuple(mask.shape)} does not cover {lengths} tokens and {list(counts)} more.")
    positions = batch.positions
    if positions is None:
        positions = (torch.tensor(lengths, device="cpu")[:, None] + torch.arange(width, device="cpu")).to(batch.tokens)
    return batch._replace(counts=counts, positions=positions)


def _key_of(batch: Batch, cache: KVCache, frontend: Frontend) -> Hashable:
    """Equal for the steps that one graph can replay, as long as the model stays the same."""
    shapes, tensors = batch.padded_shapes(), batch.tensors()
    inputs = tuple((name, shapes[name], tensor.dtype) for name, tensor in tensors.items())
    settings = tuple((name, repr(value)) for name, value in batch.extras.items() if name not in tensors)
    autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else None
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None) or matmul.allow_tf32  # the first from torch 2.9
    return inputs, settings, autocast, precision, cache.spec(), tuple(frontend.cache_classes(cache))
