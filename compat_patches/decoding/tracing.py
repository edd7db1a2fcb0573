"""Runs one step on a model's shadow, with our attention kernel over the KV cache."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ..graphs.capture import Recorder
from ..graphs.guard import CaptureGuard, QuestionsUnwatched, Uncapturable
from ..graphs.kept_state import refusing_kept_state
from ..graphs.shadow import Shadow, modules_outside_experts
from ..kernels.triton import attention, prefill
from ..kernels.triton.attention import Prologue, Scores
from ..kernels.triton.attention.table import KVTable
from ..kernels.triton.runtime.fixed_weights import fixed_weights
from ..torch_internals import scaled_dot_product_attention
from .agreement import RecordedRouting
from .attention import Interception
from .batch import Batch
from .frontend import Frontend, Past
from .fusion import Fusion
from .fusion.routing import FUSED_FUNCTIONS
from .kv_cache import KVCache
from .recurrence import Padding, Recurrence
from .rotary import SharedRotary
from .scales import LiveScales
from .status import Options

_MOST_TOKENS_BY_ROW = 16  # of a sequence. Up to here the decoding kernel is faster, since it splits the context


class Tracer:
    """A context. It holds the model's tensors, and lets go of them as it ends."""

    def __init__(
        self, frontend: Frontend, options: Options, tables: Mapping[torch.device, KVTable], has_any_width: bool = False
    ) -> None:
        self._frontend, self._tables, self._shadow = frontend, tables, Shadow()
        self._attended: set[int] = set()
        self._has_any_width = has_any_width  # the decoding kernel would be compiled for each
        self.rotaries: list[SharedRotary] = []
        self.fusion = Fusion(self._attend, frontend) if options.fuse else None
        self.scales = LiveScales()
        self.guard = CaptureGuard(list(tables))
        self.routing = RecordedRouting()

    def __enter__(self) -> Tracer:
        return self

    def __exit__(self, *failure: object) -> None:
        self._shadow.dismantle()
        if self.fusion:
            self.fusion.dismantle()
        vars(self.guard).clear()
        vars(self).clear()  # its parts call back into it, and those cycles would wait for the collector

    def run(
        self, model: nn.Module, batch: Batch, cache: KVCache, recurrence: Recurrence, recorder: Recorder | None
    ) -> Tensor:
        """A warm-up if there is no recorder. That compiles the kernels, and finds what a graph cannot hold."""
        shadow = self._root = self._shadow.of(model, self._adapt, moves_inputs=len(self._tables) > 1)
        interception, self.routing = Interception(self._attend, is_warm_up=recorder is None), RecordedRouting()
        self._begin_step(recurrence.padding)
        fused = FUSED_FUNCTIONS if self.fusion else {}
        self.guard.recorder = recorder
        self.guard.replacements = {scaled_dot_product_attention: interception.sdpa, **fused}
        past = Past(interception.update, next(iter(self._tables.values())).longest, None, recurrence.states)
        with ExitStack() as contexts:
            if recorder is None:  # a rotary embedding may keep state, since it can run between the graphs
                modules = [each for each in modules_outside_experts(shadow) if not self._frontend.is_rotary(each[1])]
                contexts.enter_context(refusing_kept_state(modules, self.guard.tensors_used))
            contexts.enter_context(self._frontend.attending(interception))
            contexts.enter_context(fixed_weights())
            for mode in (self.guard, *([self.fusion.residuals] if self.fusion else []), self.routing):
                contexts.enter_context(mode)
            contexts.enter_context(QuestionsUnwatched())
            logits = self._frontend.forward(shadow, batch, cache, past)
        return self._if_served(logits, cache, recurrence)

    def run_unwatched(self, batch: Batch, cache: KVCache, recurrence: Recurrence, table: KVTable) -> Tensor:
        """After a warm-up on one GPU. It keeps nothing of the step, and goes without modes, which slow Python down."""
        self._tables, interception = {table.numbers.device: table}, Interception(self._attend, is_warm_up=False)
        past = Past(interception.update, table.longest, None, recurrence.states)
        self._begin_step(recurrence.padding)
        try:
            with self._frontend.attending(interception):
                return self._if_served(self._frontend.forward(self._root, batch, cache, past), cache, recurrence)
        finally:
            self.forget_step()

    def forget_step(self) -> None:
        self._begin_step(None)
        self.routing = RecordedRouting()
        with self.fusion.residuals if self.fusion else ExitStack():  # which forgets its last sum as it starts
            pass

    def _begin_step(self, padding: Padding | None) -> None:
        self._attended.clear()
        if self.fusion:
            self.fusion.padding = padding
        for rotary in self.rotaries:
            rotary.begin_step()

    def _if_served(self, logits: Tensor, cache: KVCache, recurrence: Recurrence) -> Tensor:
        if recurrence.padding:
            recurrence.padding.require_heeded(recurrence.states)
        if missed := cache.layers.keys() - self._attended:
            raise Uncapturable(f"layer {min(missed)} computes its attention in its own code")
        return logits

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layer: int, scores: Scores, prologue: Prologue) -> Tensor:
        table = self._tables[q.device]
        if layer not in table.layers:
            raise Uncapturable(f"layer {layer} attends to something other than its KV cache")
        is_prompt = self._has_any_width or len(q) > _MOST_TOKENS_BY_ROW * table.sequences
        if reason := attention.obstacle(q, k, v, table.layers[layer]) or (
            is_prompt and prefill.obstacle(k, v, prologue)
        ):
            raise Uncapturable(f"in layer {layer}, {reason}")
        self._attended.add(layer)
        out: Tensor = (prefill if is_prompt else attention).attend(q, k, v, table, layer, scores, prologue)
        return out.to(torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled() else out  # as torch's own does

    def _adapt(self, module: nn.Module, shadow: nn.Module) -> None:
        self._frontend.prepare_shadow(module, shadow)
        if self._frontend.is_rotary(module):
            shared = next((rotary for rotary in self.rotaries if rotary.is_like(module)), None)
            if shared is None:
                self.rotaries.append(shared := SharedRotary(module, self.guard))
            else:
                shared.modules.append(module)
            vars(shadow).update(forward=shared, shared=shared)
        elif self.fusion:
            self.fusion.fuse(shadow)
            self.scales.follow(module, shadow)
