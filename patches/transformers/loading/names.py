"""What a model calls the tensors of a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from .release import release


def names_in_model(model: Any, keys: Iterable[str], key_mapping: dict[str, str] | None) -> dict[str, str]:
    """Follows transformers' renaming. Leaves out the keys that this class of model is known to have no use for."""
    rename, modules, prefix = (
        release.renamer(model, key_mapping),
        dict(model.named_modules()),
        f"{model.base_model_prefix}.",
    )
    unused = model._keys_to_ignore_on_load_unexpected or ()
    names = {}
    for key in keys:
        name = rename(key)
        # A base model can be loaded from a checkpoint with a head, and the other way round.
        options = (name, name.removeprefix(prefix), prefix + name, key)
        found = next((option for option in options if option.rpartition(".")[0] in modules), None)
        is_unwanted_head = name.startswith("lm_head.") and model.get_output_embeddings() is None
        if found or not (is_unwanted_head or any(re.search(pattern, name) for pattern in unused)):
            names[key] = found or name
    return names
