"""A PEFT adapter that is merged into its base a block at a time."""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from typing import Any

from torch import nn

from compat_patches.checkpoints.files import first_of


class Adapter:
    def __init__(self, name: str) -> None:
        if find_spec("peft") is None:
            raise ImportError(f"{name} is an adapter, and merging it needs PEFT: pip install peft")
        self._name, self._peft = name, importlib.import_module("peft")
        self._config = config = self._peft.PeftConfig.from_pretrained(name)
        if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
            raise ValueError(f"Cannot merge {name}: what it does to the model is no change of the weights.")
        if config.task_type not in (None, "CAUSAL_LM"):
            raise ValueError(f"Cannot merge {name}: its task_type is {config.task_type}, and not CAUSAL_LM.")
        if not config.base_model_name_or_path:
            raise ValueError(f"Cannot merge {name}: its config has no base_model_name_or_path.")
        self.base: str = config.base_model_name_or_path

    def attach(self, model: Any, tokenizer: Any) -> None:
        """PEFT would pass over tensors that fit no layer, and the result would look like a model that was not tuned."""
        if tokenizer is not None and len(tokenizer) > len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(len(tokenizer))
        _untie_head(model, self._peft.load_peft_weights(self._name, "cpu"))
        self._config.inference_mode = True
        self._tuned = self._peft.PeftModel(model, self._config)
        outcome = self._tuned.load_adapter(self._name, "default", torch_device="cpu")
        if outcome.unexpected_keys:
            raise ValueError(f"Cannot merge {self._name}: {self.base} has no {first_of(outcome.unexpected_keys)}.")
        if missing := [key for key in outcome.missing_keys if self._tuned.base_model.prefix in key]:
            raise ValueError(f"Cannot merge {self._name}: it lacks {first_of(missing)}.")

    def merge(self) -> None:
        """Into the modules that the model shows now."""
        self._tuned.base_model.merge_and_unload(safe_merge=True)


def _untie_head(model: Any, adapter_keys: Any) -> None:
    """What is merged into one of two tied weights would change the other too."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    paths = [f".{path}." for path, module in model.named_modules() if module in (head, embedding)]
    if head is not None and head.weight is embedding.weight and any(p in key for p in paths for key in adapter_keys):
        head.weight = nn.Parameter(head.weight.detach().clone())
        for module in model.modules():
            if hasattr(getattr(module, "config", None), "tie_word_embeddings"):
                module.config.tie_word_embeddings = False
