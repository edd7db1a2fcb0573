"""Tells the runner in `compat_patches.decoding` how transformers' models are called."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, modeling_utils

from compat_patches.decoding.attention import Interception
from compat_patches.decoding.batch import Batch
from compat_patches.decoding.frontend import Past
from compat_patches.decoding.kv_cache import KVCache
from compat_patches.graphs.code import Packages
from compat_patches.graphs.guard import Uncapturable
from compat_patches.graphs.shadow import modules_outside_experts
from compat_patches.kernels.triton.attention import Scores

from ..._shared.scoped import setting
from ..rotary_device import is_rotary_class
from ..rotary_inputs import move_tables
from . import context
from .cache_adapter import AttachedCache, BackedCache
from .inputs import CACHE_NAMES
from .recurrent import arguments_with, states_in, states_of, with_states

PACKAGES = Packages(
    followed=("transformers", "transformers_modules", "peft"),  # the second holds the code that comes with a checkpoint
    trusted=(
        *("accelerate", "huggingface_hub", "awq", "auto_gptq", "bitsandbytes", "einops", "timm", "kernels"),
        *("flash_attn", "flash_attn_interface", "fla", "causal_conv1d", "mamba_ssm"),
    ),
)
_OURS = "compat_patches_decode"  # our name in transformers' attention interface
_KNOWN_IMPLEMENTATIONS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")
# What attention functions are passed, and that changes nothing for a step. The window comes with the cache.
_WITHOUT_EFFECT = {
    *("sliding_window", "is_causal", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"),
    *("position_embeddings", "token_type_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw", "image_sizes"),
    *("second_per_grid_ts", "rope_deltas", "is_first_iteration"),
}


class TransformersFrontend:
    packages = PACKAGES
    recurrent_states, recurrent_arguments = staticmethod(states_in), staticmethod(arguments_with)

    def __init__(self, model: Any) -> None:
        self._config = model.config.get_text_config()
        self._output: Any = None  # the class of what the model returns, and its fields for the result and the cache

    def check(self, model: Any) -> None:
        self._config = model.config.get_text_config()
        if self._config._attn_implementation not in _KNOWN_IMPLEMENTATIONS:
            raise Uncapturable(f"its attention is {self._config._attn_implementation}")
        if getattr(self._config, "alibi", False):
            raise Uncapturable("its attention has ALiBi's bias")

    def is_causal(self, model: Any) -> bool:
        owners = [self._config, *(module for _, module in modules_outside_experts(model))]
        is_bidirectional = getattr(self._config, "use_bidirectional_attention", None) not in (None, False, "vision")
        return not is_bidirectional and all(vars(owner).get("is_causal") is not False for owner in owners)

    def max_length(self, model: Any) -> int:
        return getattr(self._config, "attention_chunk_size", None) or sys.maxsize

    def configs(self, modules: Iterable[nn.Module]) -> list[object]:
        configs = (vars(module).get("config") for module in modules)
        return list({id(config): config for config in configs if isinstance(config, PretrainedConfig)}.values())

    def cache_classes(self, cache: KVCache) -> list[type]:
        return cache.classes if isinstance(cache, BackedCache) else [DynamicCache]

    def is_rotary(self, module: nn.Module) -> bool:
        return is_rotary_class(type(module))

    def prepare_shadow(self, module: nn.Module, shadow: nn.Module) -> None:
        vars(shadow).pop(context.ATTACHMENT, None)  # which may come to hold the shadow
        # A module that the prefill has not run may still have a table on the host, and a graph cannot fetch that.
        if self.is_rotary(module) and (buffer := next(module.buffers(), None)) is not None:
            move_tables(module, buffer.device)
        config, source = vars(module).get("config"), sys.modules[type(module).__module__]
        if isinstance(config, PretrainedConfig) and hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
            if source.ALL_ATTENTION_FUNCTIONS is not modeling_utils.ALL_ATTENTION_FUNCTIONS:
                raise Uncapturable("its attention functions are its own")
            vars(shadow)["config"] = _with_our_attention(config)

    @contextmanager
    def attending(self, interception: Interception) -> Iterator[None]:
        """Only a shadow's config has our name, and captures take turns. So nobody else meets this entry."""
        is_sdpa = self._config._attn_implementation == "sdpa"

        def attention(
            module: Any,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            attention_mask: Tensor | None = None,
            dropout: float = 0.0,
            scaling: float | None = None,
            softcap: float | None = None,
            s_aux: Tensor | None = None,
            **others: Any,
        ) -> tuple[Tensor, None]:
            for name, own in others.items():
                if name not in _WITHOUT_EFFECT and own is not None and own is not False:
                    raise Uncapturable(f"its attention takes {name}")
            if is_sdpa:  # which ignores both, and we must agree with it
                softcap = s_aux = None
            scores = Scores(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap or 0.0, s_aux)
            return interception.attend(query, key, value, attention_mask, dropout, scores), None

        functions = getattr(modeling_utils, "ALL_ATTENTION_FUNCTIONS", {})
        functions[_OURS] = attention
        try:
            yield
        finally:
            del functions[_OURS]

    def cache_arguments(self, past: Past) -> dict[str, Any]:
        return dict.fromkeys(CACHE_NAMES, SimpleNamespace(**_cache_methods(past, 1, past.length)))

    def forward(self, model: Any, batch: Batch, cache: KVCache, past: Past) -> Tensor:
        width, arguments = batch.tokens.shape[1], {"use_cache": True, "return_dict": True, **batch.extras}
        parameters = parameters_of(type(model).forward)
        name = cache.argument if isinstance(cache, AttachedCache) else next(n for n in CACHE_NAMES if n in parameters)
        stand_in = with_states(cache.cache, past.states) if isinstance(cache, BackedCache) else DynamicCache()
        if "cache_position" in parameters and "cache_position" not in arguments:
            arguments["cache_position"] = torch.arange(width, device=batch.tokens.device) + past.length
        # A model that is given `cache_position` counts by that, and needs the cache's length as a number on the host.
        is_counted = past.hidden is None and "cache_position" in arguments
        vars(stand_in).update(_cache_methods(past, width, 0 if is_counted else past.length))
        if past.hidden is None and not self._has_rotary(model):
            vars(stand_in)["get_usable_length"] = _refuse_length  # only what a rotary embedding does with it is mended
        arguments.update({"input_ids": batch.tokens, "position_ids": batch.positions, name: stand_in})
        if isinstance(embeddings := arguments.get("inputs_embeds"), Tensor):  # see `Arguments.batch`
            arguments.update(input_ids=None, inputs_embeds=embeddings.permute(1, 2, 0).contiguous())
        with setting(context.is_bypassed, True):
            output = model(**arguments, **({} if batch.mask is None else {"attention_mask": batch.mask}))
        if list(map(id, states_of(stand_in))) != list(map(id, past.states)):
            raise Uncapturable("it replaces its recurrent state in each step")
        if past.hidden is None:
            self._learn_output(model, output, stand_in)
        return output[_result_field(output)]  # type: ignore[no-any-return]

    def output(self, logits: Tensor, cache: Any) -> Any:
        """What the model would have returned."""
        kind, field, cache_fields = self._output
        return kind(**{field: logits}, **dict.fromkeys(cache_fields, cache))

    def _has_rotary(self, model: Any) -> bool:
        """A decoder usually has it as a child. A long prompt would wait for a search through its layers."""
        modules = chain(model.children(), (module for _, module in modules_outside_experts(model)))
        return any(map(self.is_rotary, modules))

    def _learn_output(self, model: Any, output: Any, cache: Any) -> None:
        cache_fields = [name for name, value in output.items() if value is cache]
        # transformers' loop reads the others only through this method. rope_deltas stay what the prefill made them.
        own_update, field = getattr(type(model), "_update_model_kwargs_for_generation", None), _result_field(output)
        others = output.keys() - {field, "rope_deltas", *cache_fields}
        if others and (field != "logits" or own_update is not GenerationMixin._update_model_kwargs_for_generation):
            raise Uncapturable(f"the model also returns {', '.join(sorted(others))}")
        self._output = type(output), field, cache_fields


@functools.lru_cache(maxsize=64)
def parameters_of(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _result_field(output: Any) -> str:
    return "logits" if "logits" in output else "last_hidden_state"


def _cache_methods(past: Past, width: int, length: int | Tensor) -> dict[str, Any]:
    """Those by which a model reads and writes its cache."""

    def update(key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return past.update(key_states, value_states, layer_idx)

    def mask_sizes(_: Any, layer_idx: int = 0, *__: Any, **___: Any) -> tuple[Any, int]:
        first = past.hidden(layer_idx) if past.hidden else 0
        return shown - first + width, first

    shown = past.length if past.hidden else 0
    counts = {"get_seq_length": length, "get_usable_length": shown, "get_query_offset": shown}
    methods = {name: lambda *_, count=count, **__: count for name, count in counts.items()}
    return {**methods, "update": update, "get_mask_sizes": mask_sizes}


def _refuse_length(*_: Any) -> int:
    raise Uncapturable("it asks its KV cache for a length on the host")


def _with_our_attention(config: Any) -> Any:
    own = object.__new__(type(config))
    parts = {name: part for name, part in vars(config).items() if isinstance(part, PretrainedConfig)}
    vars(own).update(vars(config), **{name: _with_our_attention(part) for name, part in parts.items()})
    vars(own)["_attn_implementation_internal"] = _OURS
    return own
