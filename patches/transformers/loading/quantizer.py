"""Our loader, as one of transformers' quantizers. We fill the packed layers, and transformers places all the rest."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

from compat_patches.checkpoints.build import PackedLayer
from compat_patches.checkpoints.checks import refuse
from compat_patches.checkpoints.dialects import NoPlace
from compat_patches.checkpoints.files import Checkpoint
from compat_patches.checkpoints.fill import Place, fill
from compat_patches.checkpoints.values import faults_in_codes
from compat_patches.editor import Function
from compat_patches.engine.versions import is_at_least
from compat_patches.formats.minifloats import E4M3
from compat_patches.formats.storage import CODES
from compat_patches.torch_internals import without_function_modes

from ..base_quantizer import BaseQuantizer
from .found import Found
from .on_disk import lend
from .parallel import Placed, fill_shares
from .release import release
from .skeleton import has_packed_experts, make_skeleton


class OtherMethod(str):
    """A `quant_method` that is no member of this release's `QuantizationMethod`."""

    @property
    def value(self) -> str:
        return str(self)


# transformers takes a model whose method is HQQ to have hqq's layers: it hooks them all, and `to` imports hqq.
_NOT_HQQS_LAYERS = OtherMethod("packed-hqq")


class PackedConfig(QuantizationConfigMixin):
    """Saves what was read. transformers' own classes need the old libraries, and drop what they do not know."""

    def __init__(self, **values: Any) -> None:
        members = {member.value: member for member in QuantizationMethod}
        method = values["quant_method"]
        vars(self).update(values, quant_method=members.get(method, OtherMethod(method)))

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "quant_method": self.quant_method.value}

    def get(self, key: str, default: Any = None) -> Any:
        """transformers takes this for a dictionary when a loaded model's config is passed to it again."""
        return self.to_dict().get(key, default)


class PackedQuantizer(BaseQuantizer):
    """The model keeps it, and a pickle of the model names it. So it lets go of the checkpoint when the load ends."""

    _may_compile = True

    def __init__(self, found: Found, options: Mapping[str, Any]) -> None:
        scheme, checkpoint, self.kept_files = found.scheme, found.checkpoint, found.kept_files()
        # save_pretrained gives the weights' file transformers' name, which auto-gptq tries where none is set.
        renamed = dict.fromkeys({"model_file_base_name"} & scheme.values.keys())
        super().__init__(PackedConfig(**{**scheme.values, **renamed}), pre_quantized=True)
        self.entry, self._method = checkpoint.entry, self.quantization_config.quant_method
        self._scheme, self._checkpoint, self._options = scheme, checkpoint, options

    def update_dtype(self, dtype: Any) -> Any:
        """For transformers 4, which has none unless the caller names one. Models of FP8 or FP4 may overflow float16."""
        has_rows = any(CODES in tensors for tensors in self._checkpoint.packed_layers.values())
        return super().update_dtype(dtype or (torch.bfloat16 if has_rows else None))

    update_torch_dtype = update_dtype

    @property
    def is_compileable(self) -> bool:
        """Whether `generate` may compile the model when its cache is static."""
        return self._may_compile

    def _convert_model_for_quantization(self, model: Any) -> None:
        """transformers would separate the experts of a few families, whether or not they are packed."""

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if self._method == "hqq":
            self.quantization_config.quant_method = model.quantization_method = _NOT_HQQS_LAYERS  # type: ignore[assignment]
        # Earlier releases forbid a break in the graph, as experts cause, and compile Gemma without being asked.
        is_hybrid = getattr(model.config, "cache_implementation", None) == "hybrid"
        has_experts = has_packed_experts(self._checkpoint)
        self._may_compile = is_at_least("transformers", "4.56") or not (has_experts or is_hybrid)
        with without_function_modes():  # transformers' default device is a mode, which slows every call
            self._skeleton = make_skeleton(model, self._checkpoint, self._scheme, self._options)
        refuse(*self._skeleton.faults, kind=NoPlace if self._skeleton.lacks_places else ValueError)
        self._planned_dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}

    def load_weights(self, load: Function, call: inspect.BoundArguments) -> Any:
        """Makes this call of `_load_pretrained_model`. Layers that stay on disk are left to it and to accelerate."""
        model, device_map = call.arguments["model"], release.device_map_of(call) or {"": "cpu"}
        names, layers, checkpoint = self._skeleton.names, self._skeleton.layers, self._checkpoint
        devices = [_device_of(f"{layer.path}.{next(iter(layer.tensors))}", device_map) for layer in layers]
        has_gpu = any(str(device) not in ("cpu", "disk") for device in device_map.values())
        places = {on: Place(torch.device(on), has_gpu and str(on) == "cpu") for on in set(devices) - {"disk"}}
        ours = [(layer, places[device]) for layer, device in zip(layers, devices) if device in places]
        renamed = [
            layer
            for layer, device in zip(layers, devices)
            if device == "disk" and not all(_is_in_a_file(layer, name, names, checkpoint) for name in layer.tensors)
        ]
        if not self._options.get("offload_buffers", True):  # so accelerate will leave them where they are
            ours, renamed = [*ours, *((layer, Place(torch.device("cpu"), False)) for layer in renamed)], []
        self._to_lend = [(layer, checkpoint) for layer in renamed]
        planned = dict(model.named_parameters()) if self._options.get("ignore_mismatched_sizes") else {}
        with release.leaving_out([*(layer for layer, _ in ours), *renamed], checkpoint, call):
            returned = load(*call.args, **call.kwargs)
        release.restore_sizes(model, planned, returned)
        outcome = release.read_outcome(returned)
        for batch in _with_values(ours, checkpoint):
            fill(fill_shares(model, batch, outcome.missing))
        refuse(*faults_in_codes(_codes_of(layers, {layer.path for layer, _ in ours}, checkpoint)))
        for bias in (layer.module.bias for layer in layers if "bias" in layer.tensors):
            vars(bias)["_is_hf_initialized"] = True  # or its parent may give it random values, as Falcon-Mamba's does

        packed = {f"{layer.path}.{name}" for layer in layers for name in layer.tensors if name != "bias"}
        others = {name: checkpoint.tensors[key] for key, name in names.items() if name not in packed}
        for name in packed & outcome.on_disk.keys():
            if "safetensors_file" in outcome.on_disk[name]:
                outcome.on_disk[name].pop("dtype", None)  # or it would be cast to the model's, packed words too
        release.correct_dtypes(model, others, self._planned_dtypes, outcome)
        _tie_to_head(model, outcome.on_disk)
        del self._scheme, self._checkpoint, self._options, self._skeleton, self._planned_dtypes
        return returned

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self.quantization_config.quant_method = self._method
        for layer, checkpoint in vars(self).pop("_to_lend", ()):
            lend(layer, checkpoint)
        # With this mark, Jamba and Falcon-Mamba call a layer and then read its bias, which offloading has taken back.
        if any(parameter.is_meta for parameter in model.parameters()):
            vars(model.config).pop("_is_quantized", None)
        return model


def _with_values(layers: Sequence[Placed], checkpoint: Checkpoint) -> Iterator[Sequence[Placed]]:
    """Where the files are not mapped, their codes are read for one decoder layer at a time."""
    if not checkpoint.unread:
        yield layers
        return
    for _, group in itertools.groupby(layers, lambda placed: re.split(r"(?<=\d)\.", placed[0].key)[0]):
        batch = list(group)
        read = checkpoint.read(checkpoint.unread.keys() & {f"{x.key}.{name}" for x, _ in batch for name in x.tensors})
        yield [
            (x._replace(tensors={name: read.get(f"{x.key}.{name}", held) for name, held in x.tensors.items()}), place)
            for x, place in batch
        ]


def _codes_of(layers: list[PackedLayer], filled: set[str], checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """Those of FP8, where the load has put them: this process's share on its device, or else the file's."""
    for layer in layers:
        if getattr(layer.tensors.get(CODES), "dtype", None) is not E4M3:
            continue
        if layer.path in filled:
            codes: Any = layer.module.codes
            yield layer.key, codes.to_local() if hasattr(codes, "to_local") else codes
        else:
            yield layer.key, checkpoint.read([key := f"{layer.key}.{CODES}"])[key]


def _is_in_a_file(layer: PackedLayer, name: str, names: Mapping[str, str], checkpoint: Checkpoint) -> bool:
    """Whether transformers can tell accelerate where this tensor is."""
    key = f"{layer.key}.{name}"
    return key not in checkpoint.origins and names.get(key) == f"{layer.path}.{name}"


def _device_of(name: str, device_map: dict[str, Any]) -> Any:
    path = name
    while path and path not in device_map:
        path = path.rpartition(".")[0]
    if path not in device_map:
        raise ValueError(f"device_map has no device for {name}")
    return device_map[path]


def _tie_to_head(model: Any, on_disk: dict[str, Any]) -> None:
    """Of two tied tensors, AutoAWQ may have saved the head's. transformers 4 only looks for the embedding's."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    if head is None or not getattr(model.config, "tie_word_embeddings", False):
        return
    embedding = model.get_input_embeddings()
    name = next(f"{path}.weight" for path, module in model.named_modules() if module is embedding)
    if embedding.weight.is_meta and name not in on_disk and not head.is_meta:
        embedding.weight = head
