"""For `check`: the model that a folder or a repository describes, without its weights."""

from __future__ import annotations

import os
from typing import Any

import torch
import transformers

from compat_patches.checkpoints.source import ADAPTER_CONFIG, CONFIG, Source, Unreachable

from ..._shared.hub import HubSource


def gguf_files(source: Source) -> list[str]:
    """The file that is named, or those of a model that has no other weights."""
    if str(source.name).lower().endswith(".gguf") and os.path.isfile(str(source.name)):
        return [os.path.basename(str(source.name))]
    try:
        files = source.list_files()
    except Unreachable:
        source.failure = None  # so that the next step says what it could not fetch
        return []
    has_others = any(file.endswith((".safetensors", ".bin")) for file in files)
    return [] if has_others else sorted(file for file in files if file.lower().endswith(".gguf"))


def require_config(source: Source) -> None:
    try:
        config = source.find(CONFIG) or source.find(ADAPTER_CONFIG)
    except Unreachable as error:
        raise OSError(f"{source.name} is not a folder. {error}") from None
    if config is None:
        raise OSError(f"{source.name} has no config.json.")


def config_of(source: Source) -> Any:
    options = {"trust_remote_code": source.options["trust_remote_code"]}
    if isinstance(source, HubSource):
        options.update(revision=source.revision, local_files_only=source.is_offline or bool(source.failure))
    return transformers.AutoConfig.from_pretrained(str(source.name), **options)


def empty_model(source: Source) -> Any:
    """Of the class that saved the checkpoint, and of its dtype."""
    config = config_of(source)
    own_classes = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")]
    saved_by: Any = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    dtype = getattr(config, "dtype", None) or getattr(config, "torch_dtype", None) or torch.float16
    has_no_other = not own_classes and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with torch.device("meta"):
        if saved_by is not None and (isinstance(config, saved_by.config_class) or has_no_other):
            model = saved_by._from_config(config, torch_dtype=dtype)
        else:
            auto = getattr(transformers, max(own_classes, key=len, default="AutoModelForCausalLM"))
            model = auto.from_config(config, torch_dtype=dtype, trust_remote_code=source.options["trust_remote_code"])
    model.tie_weights()  # which transformers 5.0 leaves out on the meta device
    return model
