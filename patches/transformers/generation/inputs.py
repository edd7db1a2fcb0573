"""What transformers' loop passes to the model for one step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from compat_patches.passes.supervisor import Uncapturable

CACHE_NAMES = ("past_key_values", "cache", "past_key_value")  # the last is a layer's, in transformers 4
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


class StepInputs:
    """`key` is equal for the steps that one graph can replay. This is on the path from one token to the next."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.cache_name = next((name for name in CACHE_NAMES if given.get(name) is not None), "")
        if not self.cache_name:
            raise Uncapturable("it runs without a key-value cache")
        self.given, self.cache, self.mask = given, given[self.cache_name], given.get("attention_mask")
        self.tensors: dict[str, Tensor] = {}
        self.settings: dict[str, Any] = {}
        for name, value in given.items():
            if name == self.cache_name or name == "attention_mask":
                continue
            if isinstance(value, Tensor):
                self.tensors[name] = value
            elif value and name in _EXTRA_OUTPUTS:
                raise Uncapturable(f"{name} is set")
            elif value is None or isinstance(value, (bool, int, float, str)) or value == {}:
                self.settings[name] = value
            else:
                raise Uncapturable(f"the model is given {name}, a {type(value).__name__}")
        tokens = self.tensors.get("input_ids")
        self.is_one_token = tokens is not None and tokens.dim() == 2 and tokens.shape[1] == 1
        shapes = [(name, tensor.shape, tensor.dtype) for name, tensor in self.tensors.items()]
        autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else None
        self.key = (shapes, self.settings, autocast, type(self.cache))

    def check_mask(self, position: int) -> None:
        """The attention kernel takes a mask of padding, to which the loop adds a one for each new token."""
        if self.mask is not None and getattr(self.mask, "shape", None) != (
            len(self.tensors["input_ids"]),
            position + 1,
        ):
            raise Uncapturable("its attention mask is not one value for each token")
