"""What a decoder is called with, as a `Batch`."""

from __future__ import annotations

from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from compat_patches.decoding.batch import Batch
from compat_patches.graphs.guard import Uncapturable

from ..rotary_device import is_rotary_class
from .frontend import parameters_of
from .inputs import CACHE_NAMES, EXTRA_OUTPUTS

_MODULES_UP_TO_A_LAYERS_ROTARY = 64
_UNDERSTOOD = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", "use_cache", "return_dict"),
    *("logits_to_keep", "is_first_iteration"),  # which a model passes on to its decoder, to no effect
    *CACHE_NAMES,
    *EXTRA_OUTPUTS,
}


class Arguments:
    def __init__(self, decoder: Any, given: dict[str, Any], tokens: Tensor) -> None:
        self.decoder, self._given, self.tokens = decoder, given, tokens
        self.cache_name = next((name for name in CACHE_NAMES if name in given), "")
        self.cache = given.get(self.cache_name)
        self.uses_cache = bool(self._setting("use_cache"))
        self.returns_dict = bool(self._setting("return_dict"))

    @classmethod
    def of(cls, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """None if it is no decoder of text, or if the call is one that it will refuse."""
        _, *parameters = parameters_of(type(decoder).forward)
        if "position_ids" not in parameters or set(CACHE_NAMES).isdisjoint(parameters) or decoder.can_generate():
            return None
        if len(args) > parameters.index("position_ids") or not kwargs.keys().isdisjoint(parameters[: len(args)]):
            return None
        given = {name: value for name, value in (*zip(parameters, args), *kwargs.items()) if value is not None}
        ids, embeddings = given.get("input_ids"), given.get("inputs_embeds")
        if embeddings is None and _is_tensor(ids, 2) and ids.dtype in (torch.int32, torch.int64):  # type: ignore[union-attr]
            return cls(decoder, given, given["input_ids"])
        if ids is None and _is_tensor(embeddings, 3):
            return cls(
                decoder, given, given["inputs_embeds"].new_zeros(given["inputs_embeds"].shape[:2], dtype=torch.int64)
            )
        return None

    def check(self) -> None:
        """Raises Uncapturable for a call that asks for more than causal attention over the cache."""
        given, config = self._given, self.decoder.config
        for name in given.keys() - _UNDERSTOOD:
            raise Uncapturable(f"the model is given {name}")
        for name in filter(self._setting, EXTRA_OUTPUTS):
            raise Uncapturable(f"{name} is set", EXTRA_OUTPUTS[name])
        if self.cache is not None and not self.uses_cache:
            raise Uncapturable("it is given a KV cache, and `use_cache=False`")
        if self.decoder.training and getattr(self.decoder, "gradient_checkpointing", False) and self.uses_cache:
            raise Uncapturable("gradient checkpointing may turn its KV cache off")
        may_be_packed = self.cache is None or "flash" in str(config._attn_implementation)
        if "position_ids" not in given:
            # Those with learnt positions may count them by the mask.
            modules = chain(self.decoder.children(), islice(self.decoder.modules(), _MODULES_UP_TO_A_LAYERS_ROTARY))
            if not any(is_rotary_class(type(module)) for module in modules):
                raise Uncapturable("the model is given no position_ids")
        elif self.tokens.shape[1] > 1 and "attention_mask" not in given and may_be_packed:
            raise Uncapturable("its position_ids may pack several texts into a row")

    def batch(self, lengths: list[int], is_known: bool) -> Batch:
        """`is_known` if the caller is one of transformers' loops."""
        given, (sequences, width), length = self._given, self.tokens.shape, lengths[0]
        mask, positions, places = map(given.get, ("attention_mask", "position_ids", "cache_position"))
        fits = len(lengths) == sequences and (
            mask is None or (_is_tensor(mask, 2) and mask.shape == (sequences, length + width))
        )
        if not fits or (
            positions is not None and getattr(positions, "shape", ())[-2:] not in ((sequences, width), (1, width))
        ):
            raise Uncapturable(f"its mask or its positions do not fit {sequences} sequences of {length + width} tokens")
        if any(each is not None and each.device != self.tokens.device for each in (mask, positions)):
            raise Uncapturable("its inputs are on several devices")
        if places is not None and not is_known and places.tolist() != list(range(length, length + width)):
            raise Uncapturable("its cache_position does not go on from the end of the KV cache")
        extras: dict[str, Any] = {name: False for name in EXTRA_OUTPUTS if name in given}
        if "inputs_embeds" in given:  # a batch's tensors end in [sequences, width]
            extras["inputs_embeds"] = given["inputs_embeds"].permute(2, 0, 1)
        return Batch(self.tokens, None, positions, mask, extras)

    def _setting(self, name: str) -> object:
        return self._given.get(name, getattr(self.decoder.config, name, None))


def _is_tensor(value: object, dimensions: int) -> bool:
    return type(value) is Tensor and value.dim() == dimensions and bool(value.numel())
