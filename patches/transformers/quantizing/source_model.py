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


class SourceModel:
    """`name` is a model's or an adapter's. No weight is read or downloaded before `load`."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        self._options = {"trust_remote_code": trust_remote_code}
        self._name, self._files, self.adapter = name, _files_of(name), None
        places = {name: self._files}
        if ADAPTER_CONFIG in self._files:
            self.adapter = Adapter(name)
            require_base_in_reach(name, self.adapter.base)
            self._name = self.adapter.base
            self._files = places[self._name] = _files_of(self._name, f", the base model of {name},")
            if ADAPTER_CONFIG in self._files:
                raise ValueError(f"The base model, {self._name}, holds an adapter too. Give that a folder of its own.")
        # An adapter's own comes first, since fine-tuning may have added tokens or a chat template.
        self._tokenizer_name = next((place for place, files in places.items() if files & _TOKENIZER_FILES), None)
        found = find_packed(source_for(self._name, {}), may_guess=True)
        self.is_packed = isinstance(found, Found) or bool(found.settings)
        self.config = transformers.AutoConfig.from_pretrained(self._name, **self._options)
        self._empty = self._empty_model()
        self.planned_blocks = find_blocks(self._empty)
        unfuse_experts(self._empty, lambda path: path.startswith(f"{self.planned_blocks.path}."))

    def tokenizer(self) -> Any:
        name = self._tokenizer_name
        return None if name is None else transformers.AutoTokenizer.from_pretrained(name, **self._options)

    def processor_files(self) -> list[Path]:
        """The settings for images or sound."""
        found = map(source_for(self._name, {}).find, sorted(self._files & _PROCESSOR_FILES))
        return [path for path in found if path]

    def load(self, scratch: Path) -> tuple[Any, Blocks]:
        """A dense model's weights stay memory maps of its files, which cost no memory before they are read.

        transformers 5 would stack an MoE model's experts in memory. If told to offload, it writes them to `scratch`.
        """
        path, kind = self.planned_blocks.path, type(self._empty)
        dtype = "dtype" if is_at_least("transformers", "4.56") else "torch_dtype"
        options = {dtype: "auto", "config": copy.deepcopy(self.config)}
        placing: dict[str, Any] = {"device_map": "cpu"}
        if is_at_least("transformers", "5") and not self.is_packed:
            placing = {"device_map": _all_but_blocks_on_cpu(self._empty, path), "offload_folder": str(scratch)}
        # Only our own layers can be made dense. accelerate would warn of the offloading, which is undone below.
        with substituted(active, kernels="triton"), substituted(logging.getLogger(_DISPATCHER), disabled=True):
            model, outcome = kind.from_pretrained(self._name, output_loading_info=True, **options, **placing)
        if missing := sorted(outcome["missing_keys"]):
            raise ValueError(f"Cannot quantize {self._name}: its files lack {missing[0]}.")
        _adopt_borrowed_layers(model)
        if self.is_packed and not _can_be_made_dense(model):
            raise ValueError(f"Cannot quantize {self._name}: it is quantized in a way that we cannot make dense.")
        if unhook(model):
            model.tie_weights()
        vars(model).pop("hf_device_map", None)
        if packed_layers(model):
            forget_quantization(model)
        return model, Blocks(path, model.get_submodule(path))

    def _empty_model(self) -> Any:
        """Of the class that was saved, since `AutoModelForCausalLM` would drop a vision tower."""
        config = copy.deepcopy(self.config)
        saved = getattr(transformers, next(iter(config.architectures or ()), ""), None)
        with torch.device("meta"):
            if saved is not None and saved.can_generate():
                return saved._from_config(config)
            return transformers.AutoModelForCausalLM.from_config(config, **self._options)  # type: ignore[no-untyped-call]


def _files_of(name: str, role: str = "") -> set[str]:
    source = source_for(name, {})
    try:
        files = source.list_files()
    except Unreachable:
        files = source.list_files()  # now from the cache
    if CONFIG not in files and ADAPTER_CONFIG not in files:
        reason = f"no folder has that name. {source.failure}" if source.failure else f"it has no {CONFIG}."
        raise ValueError(f"{name}{role} cannot be read: {reason}")
    return set(files)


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
