"""What a model calls the tensors of a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ..unfused_experts import upstream_conversions


def names_in_model(model: Any, keys: Iterable[str], key_mapping: dict[str, str] | None) -> dict[str, str]:
    """Follows transformers' renaming. Leaves out the keys that this class of model is known to have no use for."""
    conversions = upstream_conversions(model, key_mapping)
    renamings = [step for step in conversions if not hasattr(step, "operations")]
    patterns = {} if conversions else key_mapping or getattr(model, "_checkpoint_conversion_mapping", None) or {}
    modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
    unused = model._keys_to_ignore_on_load_unexpected or ()

    names = {}
    for key in keys:
        name = next((re.sub(old, new, key) for old, new in patterns.items() if re.search(old, key)), key)
        for renaming in renamings:
            name = renaming.rename_source_key(name)[0]
        # A base model can be loaded from a checkpoint with a head, and the other way round.
        options = (name, name.removeprefix(prefix), prefix + name, key)
        found = next((option for option in options if option.rpartition(".")[0] in modules), None)
        is_unwanted_head = name.startswith("lm_head.") and model.get_output_embeddings() is None
        if found or not (is_unwanted_head or any(re.search(pattern, name) for pattern in unused)):
            names[key] = found or name
    return names
