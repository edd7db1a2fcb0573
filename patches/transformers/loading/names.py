"""What a model calls the tensors of a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

from .release import release

_SPARE_LAYER_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def names_in_model(model: Any, keys: Iterable[str], key_mapping: dict[str, str] | None) -> dict[str, str]:
    """Follows transformers' renaming. Leaves out the keys that this class of model is known to have no use for."""
    rename, modules = release.renamer(model, key_mapping), dict(model.named_modules())
    prefix, unused = f"{model.base_model_prefix}.", _unused_patterns(model, modules.values())
    names = {}
    for key in sorted(keys):  # as transformers does. Some renamings start only once they have met an earlier key
        name = rename(key)
        # A base model can be loaded from a checkpoint with a head, and the other way round.
        options = (name, name.removeprefix(prefix), prefix + name, key)
        found = next((option for option in options if option.rpartition(".")[0] in modules), None)
        is_unwanted_head = name.startswith("lm_head.") and model.get_output_embeddings() is None
        if found or not (is_unwanted_head or any(re.search(pattern, name) for pattern in unused)):
            names[key] = found or name
    return names


def unfilled(model: Any, filled: Collection[str]) -> list[str]:
    """The model's tensors that are neither among these names, nor tied to one that is, nor known to be optional."""
    held = model.state_dict(keep_vars=True)
    loaded = {id(tensor) for name, tensor in held.items() if name in filled}
    if getattr(model.config, "tie_word_embeddings", False):  # an empty model may not have tied them yet
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        tied = {id(getattr(end, "weight", None)) for end in ends}
        loaded |= tied if tied & loaded else set()
    optional = model._keys_to_ignore_on_load_missing or ()
    absent = (name for name, tensor in held.items() if id(tensor) not in loaded)
    return [name for name in absent if not any(re.search(pattern, name) for pattern in optional)]


def _unused_patterns(model: Any, modules: Iterable[Any]) -> set[str]:
    """Besides those that the model's classes list: the layers for multi-token prediction, which follow the last one."""
    lists = (getattr(kind, "_keys_to_ignore_on_load_unexpected", None) for kind in set(map(type, modules)))
    patterns = {pattern for listed in (model._keys_to_ignore_on_load_unexpected, *lists) for pattern in listed or ()}
    config = getattr(model.config, "text_config", None) or model.config
    spare = next(filter(None, (getattr(config, key, None) for key in _SPARE_LAYER_COUNTS)), 0)
    if spare:
        numbers = range(config.num_hidden_layers, config.num_hidden_layers + spare)
        patterns |= {r"(^|\.)mtp(_layers)?\.", *(rf"(^|\.)layers\.{number}\." for number in numbers)}
    return patterns
