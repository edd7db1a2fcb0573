"""Opens the model that `compat-patches quantize` reads, so that only the block in work need be dense in memory."""

from __future__ import annotations

import copy
import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from compat_patches.checkpoints.source import ADAPTER_CONFIG, CONFIG, Unreachable
from compat_patches.engine.settings import active
from compat_patches.engine.versions import is_at_least
from compat_patches.formats import PackedWeight
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.layers.snapshot import is_borrowed
from compat_patches.passes.convert import packed_layers

from ..._shared.export import forget_quantization
from ..._shared.hub import require_base_in_reach, source_for
from ..._shared.scoped import substituted
from ..loading.found import Found, find_packed
from ..moe.unfuse import unfuse_experts
from .adapter import Adapter
from .blocks import Blocks, find_blocks
from .placement import unhook

_DISPATCHER = "accelerate.big_modeling"
_TOKENIZER_FILES = {"tokenizer_config.json", "tokenizer.json"}
_PROCESSOR_FILES = {"preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"}


class _Place:
    """A folder, or a repository on the Hub. `role` is for messages."""

    def __init__(self, name: str, options: dict[str, Any], role: str = "") -> None:
        self.name, self.options, self.source = name, options, source_for(name, options)
        try:
            self.files = set(self.source.list_files())
        except Unreachable:
            self.files = set(self.source.list_files())  # now from the cache
        if not self.files & {CONFIG, ADAPTER_CONFIG}:
            failure = self.source.failure
            reason = f"no folder has that name. {failure}" if failure else f"it has no {CONFIG}."
            raise ValueError(f"{name}{role} cannot be read: {reason}")


class SourceModel:
    """`name` is a model's or an adapter's. The model's weights are not read or downloaded before `load`."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        options = {"trust_remote_code": trust_remote_code}
        self._named = self._base = _Place(name, options)
        self.adapter = Adapter(name) if ADAPTER_CONFIG in self._named.files else None
        if adapter := self.adapter:
            require_base_in_reach(name, adapter.base)
            revision = {"revision": adapter.base_revision} if adapter.base_revision else {}
            self._base = _Place(adapter.base, {**options, **revision}, f", the base model of {name},")
            if ADAPTER_CONFIG in self._base.files:
                raise ValueError(
                    f"The base model, {adapter.base}, holds an adapter too. Give that a folder of its own."
                )
        found = find_packed(self._base.source, may_guess=True)
        self.is_packed = isinstance(found, Found) or bool(found.settings)
        self.config = transformers.AutoConfig.from_pretrained(self._base.name, **self._base.options)
        self._kind, self._empty = self._class_and_empty_model()
        self.planned_blocks = find_blocks(self._empty)
        unfuse_experts(self._empty, lambda path: path.startswith(f"{self.planned_blocks.path}."))

    def tokenizer(self) -> Any:
        """An adapter's own comes first, since fine-tuning may have added tokens or a chat template."""
        place = next((place for place in (self._named, self._base) if place.files & _TOKENIZER_FILES), None)
        return None if place is None else transformers.AutoTokenizer.from_pretrained(place.name, **place.options)

    def processor_files(self) -> list[Path]:
        """The settings for images or sound."""
        return [path for path in map(self._base.source.find, sorted(self._base.files & _PROCESSOR_FILES)) if path]

    def load(self, scratch: Path) -> tuple[Any, Blocks]:
        """A dense model's weights stay memory maps of its files, which cost no memory before they are read.

        transformers 5 would stack an MoE model's experts in memory. If told to offload, it writes them to `scratch`.
        """
        name, path = self._base.name, self.planned_blocks.path
        dtype = "dtype" if is_at_least("transformers", "4.56") else "torch_dtype"
        options = {**self._base.options, dtype: "auto", "config": copy.deepcopy(self.config), "device_map": "cpu"}
        if is_at_least("transformers", "5") and not self.is_packed:
            options.update(device_map=_all_but_blocks_on_cpu(self._empty, path), offload_folder=str(scratch))
        # Only our own layers can be made dense. accelerate would warn of the offloading, which is undone below.
        with substituted(active, kernels="triton"), substituted(logging.getLogger(_DISPATCHER), disabled=True):
            model, outcome = self._kind.from_pretrained(name, output_loading_info=True, **options)
        if missing := sorted(outcome["missing_keys"]):
            raise ValueError(f"Cannot quantize {name}: its files lack {missing[0]}.")
        _adopt_borrowed_layers(model)
        if self.is_packed and not _can_be_made_dense(model):
            raise ValueError(f"Cannot quantize {name}: it is quantized in a way that we cannot make dense.")
        if unhook(model):
            model.tie_weights()
        vars(model).pop("hf_device_map", None)
        if packed_layers(model):
            forget_quantization(model)
        return model, Blocks(path, model.get_submodule(path))

    def _class_and_empty_model(self) -> tuple[Any, Any]:
        """The class that was saved, since `AutoModelForCausalLM` would drop a vision tower or a classifier's head.

        An adapter may have been trained without that tower, and then has other paths.
        """
        saved = getattr(transformers, next(iter(self.config.architectures or ()), ""), None)
        with torch.device("meta"):
            if saved is not None:
                empty = saved._from_config(copy.deepcopy(self.config))
                if not self.adapter or self.adapter.keys_below(find_blocks(empty).path):
                    return saved, empty
            auto: Any = transformers.AutoModelForCausalLM
            trust = self._base.options["trust_remote_code"]
            return auto, auto.from_config(copy.deepcopy(self.config), trust_remote_code=trust)


def _adopt_borrowed_layers(model: Any) -> None:
    """bitsandbytes' layers become ours, over the same tensors. PEFT would otherwise round each merge back into them."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if is_borrowed(layer) and (weight := layer.packed_weight()) is not None:
                tensors = {key: tensor.data for key, tensor in weight.tensors.items()}
                ours = QuantizedLinear(PackedWeight(weight.layout, tensors, getattr(weight.bias, "data", None)))
                ours.dense_dtype = model.dtype
                setattr(parent, name, ours)
    for mark in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
        vars(model).pop(mark, None)


def _can_be_made_dense(model: Any) -> bool:
    """Our layers hold their codes as buffers, so any among the parameters are another library's."""
    has_other_codes = any(not weight.is_floating_point() or weight.element_size() == 1 for weight in model.parameters())
    return bool(packed_layers(model)) and not has_other_codes


def _all_but_blocks_on_cpu(model: nn.Module, blocks: str) -> dict[str, str]:
    places, steps = {blocks: "disk"}, blocks.split(".")
    for depth, step in enumerate(steps):
        parent = model.get_submodule(".".join(steps[:depth]))
        others = {*parent._modules, *parent._parameters, *parent._buffers} - {step}
        places.update({".".join([*steps[:depth], name]): "cpu" for name in others})
    return places
