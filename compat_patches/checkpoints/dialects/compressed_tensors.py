"""The settings of compressed-tensors, which llm-compressor writes whatever algorithm chose the codes."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...formats import GptqLayout
from ...formats.storage import CODES, CompressedTensorsStorage, SignedBytesStorage, Storage
from .known_settings import names
from .row_formats import row_storage
from .scheme import Block, LayerTensors, Scheme, is_table

_PACKED = "pack-quantized"
_ROW_BY_ROW = names(
    "int-quantized float-quantized naive-quantized mxfp8-quantized nvfp4-pack-quantized mxfp4-pack-quantized",
    "mixed-precision",
)
_BITS = (2, 4, 8)  # the other widths were packed in one way by early releases, and in another by later ones
_FUSED_INTO_WEIGHTS = ("weight_input", "weight_output")  # as the location of a transform

_KNOWN = names(
    "quant_method config_groups format ignore kv_cache_scheme sparsity_config moe_sparsity_config transform_config",
    "quantization_status global_compression_ratio version run_compressed dequantize use_optimized_inference",
    "provider bits group_size",  # which other tools add. The groups say the same
)
_KNOWN_IN_GROUP = names("targets weights input_activations output_activations format")
_KNOWN_OF_WEIGHTS = names(
    "num_bits type symmetric strategy group_size block_structure actorder dynamic observer observer_kwargs",
    "scale_dtype zp_dtype",
)

Weights = Mapping[str, Any]  # a group's `weights`


class CompressedTensorsScheme(Scheme):
    method = title = "compressed-tensors"
    library, codes_name = "compressed_tensors", "weight_packed"
    tensor_names = CompressedTensorsStorage.tensor_names

    def out_of_scope(self) -> str | None:
        groups, sparsity = self.values.get("config_groups"), self.values.get("sparsity_config")
        if not groups or not is_table(groups) or not self._groups:
            return "its config_groups describe no packed weights"
        if isinstance(sparsity, Mapping) and sparsity.get("format", "dense") != "dense":
            return f"its weights are stored as {sparsity['format']}"
        for name, group in self._groups.items():
            if (packing := self._packing_of(group)) not in (_PACKED, *_ROW_BY_ROW):
                return f"the weights of {name} are stored as {packing}"
        return None

    def faults(self) -> Iterator[str]:
        yield from self._unknown(self.values, _KNOWN)
        if pruned := self.values.get("moe_sparsity_config"):
            yield self._fault("moe_sparsity_config", pruned, "and experts pruned by layer are not supported")
        if _applies_at_run_time(transforms := self.values.get("transform_config")):
            yield self._fault("transform_config", transforms, "and a transform of the activations is not supported")
        for name, group in self._groups.items():
            yield from self._faults_of_group(f"config_groups.{name}.", group)

    def unsupported(self) -> str | None:
        for name, group in self._groups.items():
            weights = group["weights"]
            if weights.get("dynamic"):
                return f"the weights of {name} are dynamic"
            if self._packing_of(group) != _PACKED:
                continue
            if (bits := weights.get("num_bits", 8)) not in _BITS:
                return f"the weights of {name} have {bits} bits"
            if (strategy := _strategy(weights)) not in ("group", "channel", "tensor"):
                return f"the weights of {name} have the strategy {strategy}"
            if not _is_int(weights):
                return f"the type of the weights of {name} is not int"
        return None

    @property
    def packing(self) -> str:
        return str(self.values.get("format"))

    @property
    def writer(self) -> str:
        return f"compressed-tensors {self.values.get('version', '')}".strip()

    def storage(self, layer: str, in_features: int, out_features: int, tensors: LayerTensors) -> Storage:
        """Targets name the writer's modules, which a file may call otherwise. Then the group that fits is meant."""
        codes, groups = tensors.get(CODES, tensors.get(self.codes_name)), self._candidates(layer)
        is_in_bytes = codes is not None and codes.element_size() == 1
        if is_in_bytes and not _needs_more_than_scales(groups, tensors):
            return row_storage(in_features, out_features, tensors, self.blocks(layer))
        if is_in_bytes and getattr(codes, "dtype", None) is not torch.int8:
            raise ValueError("floats with zero points or act-order are not supported")
        if not (groups := list(filter(_is_int, groups))):
            raise ValueError("the config contradicts the tensors: the codes are integers, and it says floats")
        candidates = [_storage(weights, in_features, out_features, tensors) for weights in groups]
        fitting = (each for each in candidates if len(candidates) == 1 or _fits(each, tensors))
        return next(fitting, candidates[0])

    def blocks(self, layer: str) -> list[Block]:
        return list(map(_block, self._candidates(layer)))

    @property
    def rounds_activations(self) -> bool:
        return bool(self.values.get("kv_cache_scheme")) or any(
            map(_has_activations, self.values["config_groups"].values())
        )

    def has_act_order(self, layer: str) -> bool:
        return all(map(_has_act_order, self._candidates(layer)))

    def _candidates(self, layer: str) -> list[Weights]:
        """A target that is the layer's name comes before a pattern, and a pattern before a class."""
        by_name, patterns = self._targets
        named = by_name.get(layer) or next((weights for pattern, weights in patterns if pattern.match(layer)), None)
        if named:
            return [named]
        groups = sorted(self._groups.values(), key=lambda group: group["targets"] != ["Linear"])
        return [group["weights"] for group in groups]

    def _packing_of(self, group: Mapping[str, Any]) -> str:
        return str(group.get("format") or self.packing)

    @functools.cached_property
    def _groups(self) -> dict[str, Mapping[str, Any]]:
        """Without those that only round activations, such as attention's."""
        groups = self.values["config_groups"].items()
        return {name: group for name, group in groups if group.get("weights") or not _has_activations(group)}

    @functools.cached_property
    def _targets(self) -> tuple[dict[str, Weights], list[tuple[re.Pattern[str], Weights]]]:
        targets = {target: group["weights"] for group in self._groups.values() for target in group["targets"]}
        return targets, [(re.compile(text[3:]), targets[text]) for text in sorted(targets) if text.startswith("re:")]

    def _faults_of_group(self, within: str, group: Mapping[str, Any]) -> Iterator[str]:
        yield from self._unknown(group, _KNOWN_IN_GROUP, within)
        targets, weights = group.get("targets"), group.get("weights")
        if not isinstance(targets, list) or not all(map(_is_target, targets)):
            yield self._fault(f"{within}targets", targets, "but must list names, classes and regular expressions")
        if not isinstance(weights, Mapping):
            yield self._fault(f"{within}weights", weights, "but must say how the weights are quantized")
            return
        yield from self._unknown(weights, _KNOWN_OF_WEIGHTS, f"{within}weights.")
        if type(weights.get("num_bits", 8)) is not int:
            yield self._fault(f"{within}weights.num_bits", weights["num_bits"], "but must be a whole number")
        if weights.get("symmetric", True) not in (True, False):
            yield self._fault(f"{within}weights.symmetric", weights["symmetric"], "but must be true or false")
        if _strategy(weights) in ("group", "tensor_group"):
            yield from self._group_size_faults(f"{within}weights.group_size", weights.get("group_size"))
        if _strategy(weights) == "block":
            yield from self._block_faults(f"{within}weights.block_structure", _block_structure(weights))


def _storage(weights: Weights, in_features: int, out_features: int, tensors: LayerTensors) -> Storage:
    size, zero_point = min(_block(weights)[1] or in_features, in_features), tensors.get("weight_zero_point")
    if zero_point is not None:  # early releases also saved those of symmetric weights, which are 0
        zero_point_type: torch.dtype | None = zero_point.dtype
    else:
        zero_point_type = None if weights.get("symmetric", True) else torch.int32
    bits, has_g_idx = 8 if CODES in tensors else weights.get("num_bits", 8), _has_g_idx(weights, tensors)
    layout = GptqLayout(bits, in_features, out_features, size, zero_offset=0)
    kind, scale = SignedBytesStorage if CODES in tensors else CompressedTensorsStorage, tensors.get("weight_scale")
    is_lone = _strategy(weights) == "tensor" and scale is not None and scale.numel() == 1
    return kind(layout, zero_point_type, has_g_idx, tuple(tensors["weight_scale"].shape) if is_lone else None)


def _needs_more_than_scales(groups: list[Weights], tensors: LayerTensors) -> bool:
    """Whether a layer has zero points or act-order."""
    is_symmetric, zero_point = (
        any(weights.get("symmetric", True) for weights in groups),
        tensors.get("weight_zero_point"),
    )
    has_zero_points = zero_point is not None and not zero_point.is_meta and bool(zero_point.float().any())
    return has_zero_points or not is_symmetric or all(_has_g_idx(weights, tensors) for weights in groups)


def _has_g_idx(weights: Weights, tensors: LayerTensors) -> bool:
    """-1 is what a g_idx holds until the layer is calibrated, and stands for the plain order."""
    g_idx = tensors.get("weight_g_idx")
    return _has_act_order(weights) if g_idx is None else g_idx.is_meta or not bool((g_idx == -1).all())


def _block(weights: Weights) -> Block:
    strategy = _strategy(weights)
    if strategy == "block":
        return tuple(_block_structure(weights))
    return int(strategy != "tensor"), max(weights["group_size"], 0) if strategy in ("group", "tensor_group") else 0


def _block_structure(weights: Weights) -> Any:
    """Early releases wrote it as `128x128`."""
    given = weights.get("block_structure")
    return (
        list(map(int, given.split("x"))) if re.fullmatch(r"\d+x\d+", str(given)) and isinstance(given, str) else given
    )


def _is_int(weights: Weights) -> bool:
    return str(weights.get("type", "int")).lower() == "int"


def _has_activations(group: Mapping[str, Any]) -> bool:
    return bool(group.get("input_activations") or group.get("output_activations"))


def _fits(storage: Storage, tensors: LayerTensors) -> bool:
    return all(name in tensors and tensors[name].shape == spec.shape for name, spec in storage.specs().items())


def _strategy(weights: Weights) -> str:
    size = weights.get("group_size")
    return str(weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")).lower()


def _has_act_order(weights: Weights) -> bool:
    """The other orders, `weight` and `static`, leave each group's inputs side by side."""
    return str(weights.get("actorder")).lower() in ("group", "dynamic", "true")


def _is_target(target: object) -> bool:
    try:
        return isinstance(target, str) and (not target.startswith("re:") or bool(re.compile(target[3:])))
    except re.error:
        return False


def _applies_at_run_time(transforms: Any) -> bool:
    """Anything but a list of transforms that are already multiplied into the weights."""
    if not transforms:
        return False
    try:
        schemes = transforms["config_groups"].values()
        return any(step["location"] not in _FUSED_INTO_WEIGHTS for scheme in schemes for step in scheme["apply"])
    except (KeyError, TypeError, AttributeError):
        return True
