"""One process's share of a packed linear layer, for tensor parallelism. Whoever calls it joins or sums the outputs.

A share is cut from the packed words, so nothing is unpacked or rounded. Where the inputs are divided:

    groups in order   each share takes its own groups. If a cut falls inside one, all are first split into smaller ones
    act-order         a share's inputs belong to any group, so it keeps the scales and zero points of all
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from ..formats import PackedWeight
from ..formats.layout import INPUTS, OUTPUTS
from ..formats.storage import Storage
from .linear import QuantizedLinear

_OWN_COPY: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
_SMALLEST_GROUP = 32  # that splitting may leave. Below, the scales would take much of the memory that was to be saved


class Division(NamedTuple):
    mesh: Any  # torch's DeviceMesh, of one dimension
    axis: int
    storage: Storage  # of the whole layer
    unused: dict[str, Tensor]  # the checkpoint's tensors that only a save needs


class DividedLinear(QuantizedLinear):
    """`in_features` and `out_features` are the whole layer's. `layout` and `weight` are the share's."""

    division: Division
    _cuts: dict[str, int]  # the buffers that are divided, each with its dimension

    def hold_share(self, division: Division, whole: PackedWeight, device: Any) -> None:
        """Copies only the share, so `whole` may be a view of a file."""
        rank, size = division.mesh.get_local_rank(), division.mesh.size()
        weight, cuts = _ready_to_cut(whole, division.axis, size)
        share: dict[str, Any] = {
            field: (tensor.chunk(size, cuts[field])[rank] if field in cuts else tensor).to(device, **_OWN_COPY)
            for field, tensor in weight._asdict().items()
            if isinstance(tensor, Tensor)
        }
        self._buffers.clear()
        self.hold(weight._replace(**share), self.dense_dtype)
        self.register_buffer("bias", share.get("bias"))
        self.division = division
        self._cuts = {weight.layout.tensor_names.get(field, field): cuts[field] for field in cuts.keys() & share.keys()}
        self._add_bias_once()

    def gather(self) -> dict[str, Tensor]:
        """The whole layer as its checkpoint holds it, on the CPU. Every process must call this."""
        storage, layout = self.division.storage, self.division.storage.layout
        whole = {
            name: (self._as_dtensor(name).full_tensor() if name in self._cuts else tensor).cpu()
            for name, tensor in self.named_buffers()
        }
        weight = PackedWeight(layout, **{f: whole[name] for f, name in layout.tensor_names.items() if name in whole})
        if len(weight.scales) > layout.groups:
            step = min(layout.group_size, layout.in_features) // self.layout.group_size
            weight = weight._replace(scales=weight.scales[::step], zeros=weight.zeros[::step])
        bias = {"bias": whole["bias"]} if "bias" in whole else {}
        return {**storage.write(weight), **self.division.unused, **bias}

    def _add_bias_once(self) -> None:
        self.bias_is_zero |= self.division.axis == INPUTS and self.division.mesh.get_local_rank() > 0

    def _as_dtensor(self, name: str) -> DTensor:
        return DTensor.from_local(self.get_buffer(name), self.division.mesh, [Shard(self._cuts[name])], run_check=False)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """As plain tensors, the shares would be taken for copies of one another."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: self._as_dtensor(name) for name in sorted(self._cuts)})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in self._cuts:
            if isinstance(tensor := state_dict.get(prefix + name), DTensor):
                state_dict[prefix + name] = tensor.to_local().clone()  # it may be a view of our own
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._add_bias_once()


def _ready_to_cut(weight: PackedWeight, axis: int, size: int) -> tuple[PackedWeight, dict[str, int]]:
    """The whole tensors under a share's layout, and the dimension along which each is to be cut into equal parts."""
    layout, is_act_order = weight.layout, weight.is_act_order()
    length, per_word = layout.shape[axis], 32 // math.gcd(layout.bits, 32)
    part, group_size = length // size, min(layout.group_size, length)
    refusal = f"its {length} {'inputs' if axis == INPUTS else 'outputs'} cannot be divided among {size} processes"
    if layout.grouped_axis != INPUTS:
        raise ValueError(f"{refusal}: its groups run along the outputs, as with HQQ's axis=0")
    if length % (size * per_word):
        raise ValueError(f"{refusal}: each needs a multiple of {per_word}, to fill its packed words")
    weight = weight if is_act_order else weight._replace(g_idx=None)
    if axis == OUTPUTS:
        cuts = {"qweight": 1, "scales": 1, "zeros": 1, "bias": 0}
        return weight._replace(layout=replace(layout, out_features=part)), cuts
    if weight.g_idx is not None:
        share = layout.resized((part, layout.out_features), layout.groups)
        # A g_idx of nothing but zeros would be read as a placeholder.
        if share.groups != layout.groups or not all(groups.any() for groups in weight.g_idx.chunk(size)):
            raise ValueError(f"{refusal}, with act-order and group_size={layout.group_size}")
        return weight._replace(layout=share), {"qweight": 0, "g_idx": 0}
    smaller = math.gcd(group_size, part)
    if smaller < min(_SMALLEST_GROUP, group_size, part):
        raise ValueError(f"{refusal}: {part} each do not fit group_size={layout.group_size}")
    scales, zeros = (
        tensor.repeat_interleave(group_size // smaller, 0)[: length // smaller]
        for tensor in (weight.scales, weight.zeros)
    )
    share = replace(layout, in_features=part, group_size=smaller)
    return weight._replace(layout=share, scales=scales, zeros=zeros), {"qweight": 0, "scales": 0, "zeros": 0}
