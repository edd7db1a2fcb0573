"""A PEFT adapter that is merged into its base a block at a time."""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from typing import Any

from torch import nn

from compat_patches.checkpoints.files import first_of

_PREFIX = "base_model.model."  # of the keys in an adapter's file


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
        self.base_revision: str | None = config.revision
        self._shapes = {key: tensor.shape for key, tensor in self._peft.load_peft_weights(name, "cpu").items()}

    def keys_below(self, path: str) -> list[str]:
        return [key for key in self._shapes if key.startswith(f"{_PREFIX}{path}.")]

    def attach(self, model: Any) -> None:
        """PEFT would pass over tensors that fit no layer, and the result would look like a model that was not tuned."""
        self._fit_embeddings(model)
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

    def _fit_embeddings(self, model: Any) -> None:
        """Fine-tuning may have resized them. And what is merged into one of two tied weights must not reach both."""
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        keys = [key for path, module in model.named_modules() if module in ends for key in self.keys_below(path)]
        whole = [key for key in keys if key.endswith(".weight") and "lora_" not in key]
        if whole and self._shapes[whole[0]][0] != len(ends[0].weight):
            model.resize_token_embeddings(self._shapes[whole[0]][0])
        if keys:
            _untie(model)


def _untie(model: Any) -> None:
    head, weight = model.get_output_embeddings(), model.get_input_embeddings().weight
    if head is not None and head.weight is weight:
        head.weight = nn.Parameter(weight.detach().clone())
        for module in model.modules():
            if hasattr(getattr(module, "config", None), "tie_word_embeddings"):
                module.config.tie_word_embeddings = False
