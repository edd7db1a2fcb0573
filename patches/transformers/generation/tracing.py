"""Runs one decoding step on a model's shadow, with our attention kernel over the lent cache."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from compat_patches.kernels.triton.attention import WIDEST_HEAD, KvTable, Prologue, Scores, decode_attention
from compat_patches.passes.graphs import Recorder
from compat_patches.passes.kept_state import refusing_kept_state
from compat_patches.passes.shadow import modules_outside_experts, shadow_of
from compat_patches.passes.supervisor import Supervisor, Uncapturable

from ..._shared.scoped import substituted
from ..rotary_device import is_rotary_class
from . import switches
from .attention import IMPLEMENTATION, Interception
from .caches import LentCache, states_of
from .fusion import Fusion
from .fusion.routing import FUSED_FUNCTIONS
from .rotary import SharedRotary
from .unplanned_attention import TORCHS_ATTENTION

_NO_PROLOGUE = Prologue()


class Tracer:
    """It holds the model's modules, so it lives only as long as the capture."""

    def __init__(
        self, model: Any, devices: list[torch.device], lent: LentCache, tables: dict[torch.device, KvTable]
    ) -> None:
        self._lent, self._tables, self._attended = lent, tables, set[int]()
        implementation = model.config.get_text_config()._attn_implementation
        self._interception = Interception(self._attend, implementation)
        self.rotaries: list[SharedRotary] = []
        self.fusion = Fusion(self._attend, implementation) if hasattr(switches, "fuse") else None
        replacements = {TORCHS_ATTENTION: self._interception.sdpa, **(FUSED_FUNCTIONS if self.fusion else {})}
        self.supervisor = Supervisor(devices, replacements)
        self.cache = lent.duplicate(lambda keys: None)
        self._configs: dict[int, Any] = {}
        self._shadow = shadow_of(model, self._replace, moves_inputs=len(devices) > 1)

    def run(self, inputs: dict[str, Any], cache_name: str, recorder: Recorder | None) -> Any:
        """A rehearsal if there is no recorder. That compiles the kernels, and finds what a graph cannot hold."""
        states = states_of(self.cache)
        self._attended.clear()
        self._interception.begin_step(is_rehearsal=recorder is None)
        for rotary in self.rotaries:
            rotary.begin_step()
        self.supervisor.recorder = recorder
        with ExitStack() as contexts:
            if recorder is None:  # a rotary embedding may keep state, since it can run between the graphs
                modules = [each for each in modules_outside_experts(self._shadow) if not is_rotary_class(type(each[1]))]
                contexts.enter_context(refusing_kept_state(modules, self.supervisor.tensors_used))
            contexts.enter_context(self._cache_of_one_token(counts_by_input="cache_position" in inputs))
            contexts.enter_context(self._interception.registered())
            contexts.enter_context(self.supervisor)
            if self.fusion:
                contexts.enter_context(self.fusion.residuals)
            output = self._shadow(**inputs, **{cache_name: self.cache})
        if self._attended != self._lent.attending.keys():
            raise Uncapturable("its attention uses neither transformers' attention interface nor torch's function")
        if list(map(id, states_of(self.cache))) != list(map(id, states)):
            raise Uncapturable("it replaces its recurrent state in each step")
        return output

    @contextmanager
    def _cache_of_one_token(self, counts_by_input: bool) -> Iterator[None]:
        """A model takes its position from `cache_position` if it is given one. Otherwise the GPU's count does."""
        position = 0 if counts_by_input else next(iter(self._tables.values())).position

        def usable_length(*_: Any) -> int:
            if not self.rotaries:  # which are the only readers of this length that we can correct
                raise Uncapturable("it asks its cache for a length on the host")
            return 0

        methods = {
            "update": self._interception.update,
            "get_seq_length": lambda *_, **__: position,
            "get_usable_length": usable_length,
            "get_query_offset": lambda *_, **__: 0,
            "get_mask_sizes": lambda *_, **__: (1, 0),
        }
        with substituted(self.cache, **methods):
            yield

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: int, scores: Scores, prologue: Prologue = _NO_PROLOGUE
    ) -> Tensor:
        held = self._lent.attending.get(layer)
        for new, old in ((k, held and held.keys), (v, held and held.values)):
            if old is None or (new.shape, new.dtype, new.device) != (
                (*old.shape[:2], old.shape[3]),
                old.dtype,
                old.device,
            ):
                raise Uncapturable(f"layer {layer} attends to something other than its cache")
        widths_fit = all(heads.shape[-1] % 8 == 0 and heads.shape[-1] <= WIDEST_HEAD for heads in (k, v))
        if q.dtype != k.dtype or q.shape[1] % k.shape[1] or not widths_fit:
            raise Uncapturable(f"the attention kernel does not take heads of {k.shape[-1]} {q.dtype} values")
        self._attended.add(layer)
        return decode_attention(q, k, v, self._tables[q.device], layer, scores, prologue)

    def _replace(self, module: nn.Module, shadow: nn.Module) -> nn.Module:
        if is_rotary_class(type(module)):
            shared = next((rotary for rotary in self.rotaries if rotary.is_like(module)), None)
            if shared is None:
                self.rotaries.append(shared := SharedRotary(module, self.supervisor))
            else:
                shared.modules.append(module)
            vars(shadow).update(forward=shared, shared=shared)
            return shadow
        if isinstance(config := vars(module).get("config"), PretrainedConfig):
            uses_interface = hasattr(sys.modules[type(module).__module__], "ALL_ATTENTION_FUNCTIONS")
            vars(shadow)["config"] = self._with_our_attention(config) if uses_interface else config
        if self.fusion:
            self.fusion.fuse(shadow)
        return shadow

    def _with_our_attention(self, config: Any) -> Any:
        if id(config) not in self._configs:
            own = self._configs[id(config)] = copy.copy(config)
            parts = {name: part for name, part in vars(config).items() if isinstance(part, PretrainedConfig)}
            vars(own).update({name: self._with_our_attention(part) for name, part in parts.items()})
            vars(own)["_attn_implementation_internal"] = IMPLEMENTATION
        return self._configs[id(config)]
