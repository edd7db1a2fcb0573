"""What transformers' loop passes to the model for one step, as a `Batch`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from compat_patches.decoding.batch import Batch
from compat_patches.graphs.guard import Uncapturable

CACHE_NAMES = ("cache", "past_key_values", "past_key_value")  # the last is a layer's, in transformers 4
_OF_A_BATCH = ("input_ids", "position_ids", "attention_mask", *CACHE_NAMES)
# Whether a token is text or of a picture. transformers 5.17 passes this for the whole text at every step.
_TOKEN_KINDS = "mm_token_type_ids"
# What a graph does not return, and the remedy.
EXTRA_OUTPUTS = {
    "output_attentions": "Get the attention weights from one forward pass over the finished text.",
    "output_hidden_states": "Get the hidden states from one forward pass over the finished text.",
    "output_router_logits": "Pass `output_router_logits=False`.",
}


def cache_argument(given: dict[str, Any]) -> str:
    for name in CACHE_NAMES:
        if given.get(name) is not None:
            return name
    raise Uncapturable("it runs without a KV cache", "Pass `use_cache=True`.")


def is_one_token(given: dict[str, Any]) -> bool:
    tokens = given.get("input_ids")
    return isinstance(tokens, Tensor) and tokens.dim() == 2 and tokens.shape[1] == 1


def batch_of(given: dict[str, Any], lengths: list[int]) -> Batch:
    """For a step after sequences of these lengths."""
    tokens, mask = given["input_ids"], given.get("attention_mask")
    whole = (len(lengths), lengths[0] + tokens.shape[1])
    if given.get("position_ids") is None:
        raise Uncapturable("the model is given no position_ids")
    if len(tokens) != len(lengths) or (mask is not None and getattr(mask, "shape", None) != whole):
        raise Uncapturable(f"its tokens or its attention mask do not fit {whole[0]} sequences of {whole[1]} tokens")
    extras = {name: value for name, value in given.items() if name not in _OF_A_BATCH}
    if getattr(extras.get(_TOKEN_KINDS), "shape", None) == whole:
        extras[_TOKEN_KINDS] = extras[_TOKEN_KINDS][:, -tokens.shape[1] :]
    for name, value in extras.items():
        if isinstance(value, Tensor):
            if value.shape == whole:
                raise Uncapturable(f"the model is given {name}, which grows from step to step")
        elif not (value is None or isinstance(value, (bool, int, float, str)) or (type(value) is dict and not value)):
            raise Uncapturable(f"the model is given {name}, a {type(value).__name__}")
        elif value and name in EXTRA_OUTPUTS:
            raise Uncapturable(f"{name} is set", EXTRA_OUTPUTS[name])
    return Batch(tokens, None, given["position_ids"], mask, extras)


def following(batch: Batch) -> Batch:
    """What the loop usually passes next, but for the tokens."""
    assert batch.positions is not None
    mask, extras = batch.mask, dict(batch.extras)
    if isinstance(extras.get("cache_position"), Tensor):
        extras["cache_position"] = extras["cache_position"] + 1
    mask = None if mask is None else torch.nn.functional.pad(mask, (0, 1), value=1)
    return Batch(batch.tokens, None, batch.positions + 1, mask, extras)


def are_equal(guess: Batch, batch: Batch) -> bool:
    """This waits for the GPU."""
    first, second = ({"mask": each.mask, **each.extras, **each.tensors()} for each in (guess, batch))
    return first.keys() == second.keys() and all(_is_same(value, second[name]) for name, value in first.items())


def _is_same(guess: object, given: object) -> bool:
    if isinstance(guess, Tensor) and isinstance(given, Tensor):
        return torch.equal(guess, given.to(guess.device))
    return type(guess) is type(given) and guess == given
