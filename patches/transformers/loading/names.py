"""What a model calls the tensors of a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from transformers import PreTrainedModel

from compat_patches.checkpoints.files import split_key
from compat_patches.checkpoints.limits import layer_counts

from .release import release

_SPARE_LAYER_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def names_in_model(
    model: Any, keys: Iterable[str], options: Mapping[str, Any], saved_config: Mapping[str, Any] | None = None
) -> dict[str, str]:
    """Follows transformers' renaming. Leaves out the keys of parts that this model is meant to be without.

    `options` are those of `from_pretrained`, and `saved_config` is the content of config.json.
    """
    rename, modules = release.renamer(model, options.get("key_mapping")), dict(model.named_modules())
    prefix, unused = f"{model.base_model_prefix}.", _unused_patterns(model, modules.values())
    saved, own = (
        layer_counts(config) for config in (saved_config or {}, model.config.to_dict() if saved_config else {})
    )
    is_cut_short = any(own[key] - saved[key] for key in own.keys() & saved.keys())  # as by `num_hidden_layers=2`
    names = {}
    for key in sorted(keys):  # as transformers does. Some renamings start only once they have met an earlier key
        name = rename(key)
        # A base model can be loaded from a checkpoint with a head, and the other way round.
        spellings = (name, name.removeprefix(prefix), prefix + name, key)
        found = next((each for each in spellings if split_key(each)[0] in modules), None)
        if found is None:
            found = min(spellings[:3], key=lambda each: len(_absent_path(each, modules)))
            if _is_left_out(model, found, modules, is_cut_short) or any(re.search(each, name) for each in unused):
                continue
        names[key] = found
    return names


def is_new_head(model: Any, name: str) -> bool:
    """Whoever loads a language model as a classifier, or as a class of their own, means to train what that adds."""
    top, saved_as = name.partition(".")[0], model.config.architectures
    if type(model).__name__ in (saved_as or ()):
        return False
    if "pooler" in name.split(".")[:2]:  # which BERT's kind builds unless it is to fill masks
        return True
    if model.can_generate():
        is_own_class = saved_as and not type(model).__module__.startswith("transformers")
        if not is_own_class or getattr(model, top, None) is model.get_output_embeddings():
            return False
    return model.base_model is not model and top != model.base_model_prefix and hasattr(model, top)


def _absent_path(name: str, modules: Collection[str]) -> list[str]:
    """The end of the path to this tensor's module, from the first step that the model does not have."""
    steps = name.split(".")[:-1]
    return next((steps[n:] for n in range(len(steps)) if ".".join(steps[: n + 1]) not in modules), [])


def _is_left_out(model: Any, name: str, modules: Collection[str], is_cut_short: bool) -> bool:
    """A whole part, such as a speech decoder, a vision tower or another class's head. Not a piece of a layer."""
    absent = _absent_path(name, modules)
    if absent[0] == "weight" or any(map(str.isdigit, name.split(".")[: -1 - len(absent)])):  # as in `weight.absmax`
        return False
    if absent[0].isdigit():
        return is_cut_short
    if absent == ["lm_head"]:
        return model.get_output_embeddings() is None
    return len(absent) > 1 or type(model).__name__ not in (model.config.architectures or [type(model).__name__])


def tied_embeddings(model: Any) -> list[Any]:
    """The embedding and the head, if they share a weight. A model made of several has neither of its own."""
    with suppress(NotImplementedError, AttributeError):
        if getattr(model.config, "tie_word_embeddings", False):
            return [model.get_input_embeddings(), model.get_output_embeddings()]
    return []


def unfilled(model: Any, filled: Collection[str]) -> list[str]:
    """The model's tensors that are neither among these names, nor tied to one that is, nor known to be optional."""
    held = model.state_dict(keep_vars=True)
    loaded = {id(tensor) for name, tensor in held.items() if name in filled}
    for part in (module for module in model.modules() if isinstance(module, PreTrainedModel)):
        tied = {id(getattr(end, "weight", None)) for end in tied_embeddings(part)}  # an empty one may not be tied yet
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
