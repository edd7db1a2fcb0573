"""Runs one step on a model's shadow, with our attention kernel over the KV cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ..graphs.capture import Recorder
from ..graphs.guard import CaptureGuard, Uncapturable
from ..graphs.kept_state import refusing_kept_state
from ..graphs.shadow import Shadow, modules_outside_experts
from ..kernels.triton import attention
from ..kernels.triton.attention import Prologue, Scores
from ..kernels.triton.attention.table import KVTable
from ..torch_internals import scaled_dot_product_attention
from .agreement import RecordedRouting
from .attention import Interception
from .batch import Batch
from .frontend import Frontend, Past
from .fusion import Fusion
from .fusion.routing import FUSED_FUNCTIONS
from .kv_cache import KVCache
from .rotary import SharedRotary
from .status import Options


class Tracer:
    """A context. It holds the model's tensors, and lets go of them as it ends."""

    def __init__(self, frontend: Frontend, options: Options, tables: Mapping[torch.device, KVTable]) -> None:
        self._frontend, self._tables, self._shadow = frontend, tables, Shadow()
        self._attended: set[int] = set()
        self.rotaries: list[SharedRotary] = []
        self.fusion = Fusion(self._attend, frontend) if options.fuse else None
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
        self, model: nn.Module, batch: Batch, cache: KVCache, states: Sequence[Tensor], recorder: Recorder | None
    ) -> Tensor:
        """A warm-up if there is no recorder. That compiles the kernels, and finds what a graph cannot hold."""
        shadow = self._shadow.of(model, self._adapt, moves_inputs=len(self._tables) > 1)
        interception, self.routing = Interception(self._attend, is_warm_up=recorder is None), RecordedRouting()
        self._attended.clear()
        for rotary in self.rotaries:
            rotary.begin_step()
        fused = FUSED_FUNCTIONS if self.fusion else {}
        self.guard.recorder = recorder
        self.guard.replacements = {scaled_dot_product_attention: interception.sdpa, **fused}
        past = Past(interception.update, next(iter(self._tables.values())).longest, None, states)
        with ExitStack() as contexts:
            if recorder is None:  # a rotary embedding may keep state, since it can run between the graphs
                modules = [each for each in modules_outside_experts(shadow) if not self._frontend.is_rotary(each[1])]
                contexts.enter_context(refusing_kept_state(modules, self.guard.tensors_used))
            contexts.enter_context(self._frontend.attending(interception))
            for mode in (self.guard, *([self.fusion.residuals] if self.fusion else []), self.routing):
                contexts.enter_context(mode)
            logits = self._frontend.forward(shadow, batch, cache, past)
        if missed := cache.layers.keys() - self._attended:
            raise Uncapturable(f"layer {min(missed)} computes its attention in its own code")
        return logits

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layer: int, scores: Scores, prologue: Prologue) -> Tensor:
        table = self._tables[q.device]
        if layer not in table.layers:
            raise Uncapturable(f"layer {layer} attends to something other than its KV cache")
        if reason := attention.obstacle(q, k, v, table.layers[layer]):
            raise Uncapturable(f"in layer {layer}, {reason}")
        self._attended.add(layer)
        return attention.attend(q, k, v, table, layer, scores, prologue)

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
