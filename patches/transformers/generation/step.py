"""One captured decoding step of one model, for one batch size and any length of text."""

from __future__ import annotations

import sys
import threading
from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from compat_patches.engine.messages import note
from compat_patches.kernels.triton.attention import KvTable
from compat_patches.passes import graphs, player
from compat_patches.passes.model_state import ModelState
from compat_patches.passes.shadow import modules_outside_experts
from compat_patches.passes.supervisor import Uncapturable

from .caches import LentCache, states_of
from .eligibility import check_model
from .inputs import StepInputs
from .tracing import Tracer

# How far rounding alone takes the logits of two right computations apart, with room to spare.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_POSITIONS = ("position_ids", "cache_position")
_one_capture_at_a_time = threading.RLock()


class Disagreement(Uncapturable):
    """The graph ran, and its logits are not the eager model's."""


class Step:
    """Making one runs the step and proves it against the eager model. It holds neither the model nor a cache."""

    def __init__(self, model: Any, inputs: StepInputs, cache: LentCache, tokens_left: int) -> None:
        dtype = next(iter(cache.attending.values())).keys.dtype
        devices = check_model(model, list(modules_outside_experts(model)), dtype)
        if "position_ids" not in inputs.tensors:
            raise Uncapturable("the model is given no position_ids")
        self.key, self._most_positions = inputs.key, sys.maxsize
        self._is_ahead = self._guessed_right = False
        # What a graph keeps must be writable outside inference mode. Autocast's copies of weights would not last.
        is_autocast, autocast_type = torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")
        uncached = torch.autocast("cuda", autocast_type, cache_enabled=False) if is_autocast else nullcontext()
        with _one_capture_at_a_time, torch.inference_mode(False), torch.no_grad(), uncached:
            self._capture(model, devices, inputs, cache, tokens_left)
            eager = model(**{**inputs.given, inputs.cache_name: cache.duplicate(lambda keys: keys)})
            error = _relative_error(self._fields["logits"], eager.logits)
        if not error <= _TOLERANCE[dtype]:
            raise Disagreement(f"the logits of its captured step were {error:.1%} off the eager model's")

    def replay(self, inputs: StepInputs, cache: LentCache, tokens_left: int) -> None:
        """Starts the step on the GPU. Until `commit`, the cache is as it was."""
        is_done, self._guessed_right = self._guessed_right and cache.has_room(self._tables), False
        if not is_done:
            self._load(inputs, cache, tokens_left)
            self._player.start()
            self._player.join()

    def run_ahead(self, tokens: Tensor, cache: LentCache) -> None:
        """Starts the next step on a guess of its inputs, so that the GPU works while the loop prepares them.

        `catch_up` must follow before anything else touches the cache.
        """
        if self._may_run_ahead and cache.has_room(self._tables) and cache.position < self._most_positions:
            self._inputs["input_ids"].copy_(tokens)
            for name in self._inputs.keys() & _POSITIONS:
                self._inputs[name].add_(1)
            self._is_ahead = True
            self._player.start()

    def catch_up(self, given: dict[str, Any] | None) -> None:
        """Takes the inputs that the loop has chosen, if any. After a right guess, `replay` has nothing to start."""
        self._guessed_right = False
        if self._is_ahead:
            if given is not None:
                is_right = all(_is_same(guess, given.get(name)) for name, guess in self._inputs.items())
                self._guessed_right = self._may_run_ahead = is_right
            self._player.join()
            self._is_ahead = False

    def commit(self, inputs: StepInputs, cache: LentCache) -> Any:
        """The model's output. Its logits are overwritten by the next replay; transformers' loop copies them first."""
        for table in self._tables.values():
            table.position.add_(1)
        if self._states:
            torch._foreach_copy_(cache.states(), self._states)
        cache.advance()
        return self._output_class(**self._fields, **dict.fromkeys(self._cache_fields, inputs.cache))

    def _capture(
        self, model: Any, devices: list[torch.device], inputs: StepInputs, cache: LentCache, tokens_left: int
    ) -> None:
        self._tables = {device: KvTable(len(cache.layers), device) for device in devices}
        self._inputs = {
            name: torch.empty(t.shape, dtype=t.dtype, device=devices[0]) for name, t in inputs.tensors.items()
        }
        tracer, arguments = Tracer(model, devices, cache, self._tables), {**inputs.settings, **self._inputs}
        self._states = states_of(tracer.cache)
        self._most_positions = min((rotary.most_positions for rotary in tracer.rotaries), default=sys.maxsize)
        self._load(inputs, cache, tokens_left)
        tracer.run(arguments, inputs.cache_name, None)
        self._load_states(cache)
        with graphs.Recorder(devices) as recorder:
            output = tracer.run(arguments, inputs.cache_name, recorder)

        self._player, self._output_class = player.Player(recorder.actions, devices), type(output)
        self._fields = {name: value for name, value in output.items() if isinstance(value, Tensor)}
        self._cache_fields = [name for name, value in output.items() if value is tracer.cache]
        if others := output.keys() - {*self._fields, *self._cache_fields}:
            raise Uncapturable(f"the model also returns {', '.join(sorted(others))}")
        self._read_by_the_graph = tracer.fusion.merged if tracer.fusion else []
        if tracer.fusion:
            note("fusion", tracer.fusion.summary())
        eager_modules = [module for rotary in tracer.rotaries if rotary.runs_eagerly for module in rotary.modules]
        self._may_run_ahead = not eager_modules  # which keep state, so a step too many would show
        self.state = state_of(model, tracer.supervisor.tensors_used, eager_modules)

    def _load(self, inputs: StepInputs, cache: LentCache, tokens_left: int) -> None:
        if cache.position >= self._most_positions:
            raise Uncapturable("its text has outgrown its table of rotary positions")
        cache.make_room(self._tables, inputs.mask, tokens_left)
        for name, tensor in self._inputs.items():
            tensor.copy_(inputs.tensors[name])
        self._load_states(cache)

    def _load_states(self, cache: LentCache) -> None:
        if self._states:
            torch._foreach_copy_(self._states, cache.states())


def state_of(model: nn.Module, tensors_used: Collection[int] = (), unwatched: Collection[nn.Module] = ()) -> ModelState:
    modules = [module for _, module in modules_outside_experts(model) if module not in unwatched]
    configs = {id(c): c for module in modules if isinstance(c := vars(module).get("config"), PretrainedConfig)}
    return ModelState(modules, configs.values(), tensors_used)


def _is_same(guess: Tensor, given: object) -> bool:
    return isinstance(given, Tensor) and torch.equal(guess, given.to(guess.device))


def _relative_error(got: Tensor, want: Tensor) -> float:
    """Of the typical sequence, since rounding can flip a near tie in an MoE router."""
    got, want = got[:, -1].float(), want[:, -1].to(got.device).float()
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).median())
