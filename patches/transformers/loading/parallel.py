"""Loading with `tp_plan` or `distributed_config`. transformers hooks the layers, and we give each its share."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers import modeling_utils

from compat_patches.checkpoints.build import PackedLayer
from compat_patches.checkpoints.fill import Place
from compat_patches.engine.versions import is_at_least
from compat_patches.formats.layout import INPUTS, OUTPUTS
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.passes.shard import is_held_by_fsdp

_OPTIONS = ("tp_plan", "tp_size", "device_mesh", "distributed_config")
_FIRST_RELEASE = "5.17"
_AXES: dict[Any, int | None] = {
    **dict.fromkeys(("colwise", "colwise_gather_output", "colwise_rep"), OUTPUTS),
    **dict.fromkeys(("rowwise", "rowwise_split_input", "rowwise_rep"), INPUTS),
    **dict.fromkeys(("replicate", "mla_kv_a_proj"), None),
    None: None,
}

Placed = tuple[PackedLayer, Place]


def parallel_option(options: Mapping[str, Any]) -> str | None:
    return next((name for name in _OPTIONS if options.get(name)), None)


def parallel_obstacle(options: Mapping[str, Any]) -> str | None:
    if (option := parallel_option(options)) and not is_at_least("transformers", _FIRST_RELEASE):
        return f"{option} is set on a transformers before {_FIRST_RELEASE}"
    config = options.get("distributed_config") or {}
    settings = config if isinstance(config, dict) else vars(config)
    used = [name for name, value in settings.items() if name.endswith("_size") and (value or 1) > 1]
    is_unknown = set(used) - {"tp_size", "fsdp_size", "dp_replicate_size"} or settings.get("enable_expert_parallel")
    if is_unknown or ("tp_size" in used and len(used) > 1):
        return f"distributed_config sets {' and '.join(used) or 'enable_expert_parallel'}"
    return None


def awaits_broadcast() -> bool:
    """With FSDP's `cpu_ram_efficient_loading`, transformers 4 loads the dense parameters in the first process only."""
    upstream: Any = modeling_utils
    return bool(upstream.is_fsdp_enabled() and not upstream.is_local_dist_rank_0())


def fill_shares(model: Any, layers: Sequence[Placed], missing: Any) -> list[Placed]:
    """Fills the layers that are spread over processes, and returns the others. `missing` is transformers' list."""
    is_tensor_parallel = (getattr(model, "_tp_size", None) or 1) > 1
    whole = []
    for layer, place in layers:
        try:
            if is_held_by_fsdp(layer.module):
                _fill_shards(layer, place.device)
                missing.difference_update(f"{layer.path}.{name}" for name in layer.tensors)
            elif is_tensor_parallel and (axis := _axis(model, layer)) is not None:
                mesh = model._device_mesh
                _divide(layer, mesh["tp"] if mesh.ndim > 1 else mesh, axis, place.device)
            else:
                whole.append((layer, place))
        except ValueError as error:
            raise ValueError(f"in {layer.path}, {error}") from None
    return whole


def _axis(model: Any, layer: PackedLayer) -> int | None:
    style = _style(model, layer.path)
    experts, _, name = layer.path.rpartition(".")
    if experts_style := ".experts." in layer.path and _style(model, experts.rpartition(".")[0]):
        # This style sums the outputs of the block, as it would those of one MLP.
        as_in_mlp = "rowwise" if name in ("down_proj", "w2") else "colwise"
        style = as_in_mlp if experts_style == "moe_tp_experts" else experts_style
    if style not in _AXES or (_AXES[style] is not None and not isinstance(layer.module, QuantizedLinear)):
        raise ValueError(f"the tp_plan asks for the style {style!r}, which compat_patches does not support")
    heads = getattr(model.config.get_text_config(), "num_key_value_heads", None)
    if name == "k_proj" and style == "colwise" and isinstance(heads, int) and heads % model._tp_size:
        raise ValueError(f"its {heads} heads cannot be divided among {model._tp_size} processes")
    return _AXES[style]


def _style(model: Any, path: str) -> Any:
    return model.tp_plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", path))


def _divide(layer: PackedLayer, mesh: Any, axis: int, device: torch.device) -> None:
    from compat_patches.layers.tensor_parallel import ShardSpec, TensorParallelLinear

    module: Any = layer.module
    whole = layer.storage.read(layer.tensors)._replace(bias=layer.tensors.get("bias"))
    unused = {
        name: tensor.clone()
        for name, tensor in layer.tensors.items()
        if name in layer.storage.records() or name.endswith("g_idx")
    }
    module.__class__ = TensorParallelLinear
    module.hold_share(ShardSpec(mesh, axis, layer.storage, unused), whole, device)
    module._hf_quantized_needs_local_tp = True  # so that transformers' hooks pass it plain tensors


def _fill_shards(layer: PackedLayer, device: torch.device) -> None:
    from torch.distributed.tensor import distribute_tensor

    module: Any = layer.module
    for name, tensor in layer.tensors.items():
        if (empty := module._parameters.get(name)) is None:
            module._buffers[name] = tensor.to(device)
        else:
            shard = distribute_tensor(tensor, empty.device_mesh, empty.placements, src_data_rank=None)
            module._parameters[name] = nn.Parameter(shard.clone(), requires_grad=False)  # not a view of the whole
