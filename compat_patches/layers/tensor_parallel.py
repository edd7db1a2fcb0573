"""One process's share of a packed linear layer, for tensor parallelism. Whoever calls it joins or sums the outputs."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from ..formats import INPUTS, PackedWeight
from ..formats.storage import Storage
from .holder import Wishes
from .linear import QuantizedLinear

_OWN_COPY: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}


class ShardSpec(NamedTuple):
    mesh: Any  # torch's DeviceMesh, of one dimension
    axis: int
    storage: Storage  # of the whole layer
    unused: dict[str, Tensor]  # the checkpoint's tensors that only a save needs


class TensorParallelLinear(QuantizedLinear):
    """`in_features` and `out_features` are the whole layer's. `layout`, `weight` and the buffers are the share's."""

    shard: ShardSpec
    _cuts: dict[str, int]  # the buffers that are divided, each with its dimension

    def hold_share(self, shard: ShardSpec, whole: PackedWeight, device: Any) -> None:
        """Copies only the share, so `whole` may be a view of a file."""
        share, cuts = equal_shares(whole, shard.axis, shard.mesh.size())[shard.mesh.get_local_rank()]
        storage, names = Storage(share.layout), share.layout.tensor_names
        stored = {name: tensor.to(device, **_OWN_COPY) for name, tensor in storage.write(share.tensors).items()}
        self._buffers.clear()
        self.hold(storage, stored, self.dense_dtype)
        self.register_buffer("bias", None if share.bias is None else share.bias.to(device, **_OWN_COPY))
        self.shard, self._cuts = shard, {names.get(name, name): dim for name, dim in cuts.items()}

    def gather(self) -> dict[str, Tensor]:
        """The whole layer as its checkpoint holds it, on the CPU. Every process must call this."""
        whole = {
            name: (self._as_dtensor(name).full_tensor() if name in self._cuts else tensor).cpu()
            for name, tensor in self.named_buffers()
        }
        storage, bias = self.shard.storage, {"bias": whole["bias"]} if "bias" in whole else {}
        tensors = storage.layout.joined(self.storage.read(whole).tensors, self.layout)
        return {**storage.write(tensors), **self.shard.unused, **bias}

    @property
    def bias_is_zero(self) -> bool:
        return self._leaves_the_bias_to_another() or super().bias_is_zero

    def _bias(self) -> Tensor | None:
        return None if self._leaves_the_bias_to_another() else super()._bias()

    def _leaves_the_bias_to_another(self) -> bool:
        """Shares of the inputs are summed, so only the first adds it."""
        return self.shard.axis == INPUTS and bool(self.shard.mesh.get_local_rank())

    def _wishes(self, is_called: bool) -> Wishes | None:
        return None

    def _as_dtensor(self, name: str) -> DTensor:
        return DTensor.from_local(self.get_buffer(name), self.shard.mesh, [Shard(self._cuts[name])], run_check=False)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """As plain tensors, the shares would be taken for copies of one another."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: self._as_dtensor(name) for name in sorted(self._cuts)})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in self._cuts:
            if isinstance(tensor := state_dict.get(prefix + name), DTensor):
                state_dict[prefix + name] = tensor.to_local().clone()  # it may be a view of our own
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def equal_shares(weight: PackedWeight, axis: int, size: int) -> list[tuple[PackedWeight, dict[str, int]]]:
    """Each process cuts them all, so that all refuse alike."""
    length = weight.layout.shape[axis]
    refusal = f"its {length} {'inputs' if axis == INPUTS else 'outputs'} cannot be divided among {size} processes"
    if length % size:
        raise ValueError(refusal)
    try:
        return [weight.slice(axis, start, start + length // size) for start in range(0, length, length // size)]
    except ValueError as error:
        raise ValueError(f"{refusal}: {error}") from None
