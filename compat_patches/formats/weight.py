"""One layer's packed tensors together with their layout, and what can be done with them in any format."""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import FLOATS, INPUTS, OUTPUTS, Layout, TensorSpec, Unpacked

_WEIGHTS_PER_BLOCK = 1 << 22  # bounds the temporaries, which are several times the size of what they produce


class PackedWeight(NamedTuple):
    layout: Layout
    qweight: Tensor
    scales: Tensor
    zeros: Tensor
    g_idx: Tensor | None = None
    bias: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.qweight.device

    @property
    def input_order(self) -> Tensor | None:
        """The input that each row of the codes belongs to, if they were sorted by group."""
        return self.g_idx if self.layout.reorders else None

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self[1:] if isinstance(tensor, Tensor)]

    def check(self) -> None:
        """Raises unless the tensors have the layout's shapes and types, and share a device. Reads no values."""
        self.layout.check_sizes()
        specs = {**self.layout.tensor_specs(), "bias": TensorSpec((self.layout.out_features,), FLOATS)}
        for field, spec in specs.items():
            if (tensor := getattr(self, field)) is not None:
                self._check_tensor(self.layout.tensor_names.get(field, field), tensor, spec)

    def check_input(self, x: Tensor) -> None:
        self._check_tensor("the input", x, TensorSpec((*x.shape[:-1], self.layout.in_features), FLOATS))

    def _check_tensor(self, name: str, tensor: Tensor, spec: TensorSpec) -> None:
        if tensor.shape != spec.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {self.layout} needs {spec.shape}")
        if tensor.dtype not in spec.dtypes:
            needed = "a floating-point type" if spec.dtypes == FLOATS else spec.dtypes[0]
            raise TypeError(f"{name} is {tensor.dtype}, but {self.layout} needs {needed}")
        if tensor.device != self.device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} is on {tensor.device} "
                f"and qweight is on {self.device}"
            )

    def is_act_order(self) -> bool:
        """Whether g_idx says more than the plain order of groups. Raises if it is out of range.

        Reading g_idx waits for the GPU, so the answer is noted on that tensor until it is written to.
        """
        g_idx = self.g_idx
        if g_idx is None or self.layout.reorders:
            return False
        question = (g_idx.data_ptr(), 0 if g_idx.is_inference() else g_idx._version, self.layout.group_size)
        noted_question, answer = vars(g_idx).get("_act_order", (None, None))
        if noted_question != question:
            if g_idx.is_meta or (g_idx.is_cuda and torch.cuda.is_current_stream_capturing()):
                return True  # it cannot be read now, and following g_idx is right for any order
            answer = self._read_act_order(g_idx.cpu())
            vars(g_idx)["_act_order"] = question, answer
        return bool(answer)

    @staticmethod
    def forget_act_order(g_idx: Tensor) -> None:
        """Call after a write that torch does not count: to a tensor of inference mode, or through `.data`."""
        vars(g_idx).pop("_act_order", None)

    def _read_act_order(self, g_idx: Tensor) -> bool:
        if torch.equal(g_idx.int(), self.layout.plain_group_index(g_idx.device)):
            return False
        lowest, highest, groups = int(g_idx.min()), int(g_idx.max()), self.layout.groups
        if lowest < 0 or highest >= groups:
            raise ValueError(
                f"g_idx holds groups {lowest} to {highest}, but scales and qzeros have groups 0 to {groups - 1}"
            )
        return highest > 0  # checkpoints without act-order sometimes store all zeros, as a placeholder

    def group_index(self) -> Tensor:
        groups, order = self._group_of_each_row(), self.input_order
        return groups if order is None else groups.index_select(0, order.argsort())

    def _group_of_each_row(self) -> Tensor:
        if self.g_idx is not None and self.is_act_order():
            return self.g_idx.clamp(0, self.layout.groups - 1)
        return self.layout.plain_group_index(self.device)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The dense [K, N] weight, by plain torch."""
        dense, order = torch.empty(self.layout.shape, dtype=dtype, device=self.device), self.input_order
        for rows, block in self.dense_blocks(torch.promote_types(dtype, torch.float32), _WEIGHTS_PER_BLOCK):
            if order is None:
                dense[rows] = block
            else:
                dense[order[rows]] = block.to(dtype)
        return dense

    def dense_blocks(self, dtype: torch.dtype, most_weights: int) -> Iterator[tuple[builtins.slice, Tensor]]:
        """Runs of rows, each with its dense values. The rows are in `input_order`, if there is one."""
        layout, group = self.layout, self._group_of_each_row()
        zeros, scales = (each.detach().to(dtype) for each in (layout.unpack_zeros(self.zeros), self.scales))
        # Neighbouring rows that share a group can share its scales, with no copy for each.
        run = 1 if self.is_act_order() else math.gcd(layout.group_size, layout.in_features, 32)

        def spread(per_group: Tensor, rows: slice) -> Tensor:
            if layout.grouped_axis == INPUTS:
                return per_group.index_select(0, group[rows][::run])[:, None]
            return torch.unflatten(per_group[:, rows].index_select(0, group).T, 0, (-1, run))

        step = max(32, most_weights // layout.out_features // 32 * 32)
        for start in range(0, layout.in_features, step):
            rows = slice(start, min(start + step, layout.in_features))
            block = layout.unpack_codes(self.qweight, rows.start, rows.stop).to(dtype)
            block.unflatten(0, (-1, run)).sub_(spread(zeros, rows)).mul_(spread(scales, rows))
            yield rows, block

    def unpack(self) -> Unpacked:
        codes = self.layout.unpack_codes(self.qweight, 0, self.layout.in_features)
        codes = codes if self.input_order is None else codes[self.input_order.argsort()]
        return Unpacked(codes, self.scales, self.layout.unpack_zeros(self.zeros), self.group_index())

    @staticmethod
    def pack(layout: Layout, unpacked: Unpacked, bias: Tensor | None = None) -> PackedWeight:
        """The inverse of `unpack`. Raises ValueError if the format cannot hold that grouping."""
        layout = layout.original()
        layout.check_sizes()
        codes, scales, zeros, group_index = unpacked
        g_idx = group_index.int().clone() if "g_idx" in layout.tensor_specs() else None
        is_plain = torch.equal(group_index.int(), layout.plain_group_index(group_index.device))
        if len(scales) != layout.groups or (g_idx is None and not is_plain):
            raise ValueError(f"{layout} cannot hold these {len(scales)} groups")
        return PackedWeight(
            layout, layout.pack_codes(codes), scales.contiguous(), layout.pack_zeros(zeros), g_idx, bias
        )

    def slice(self, axis: int, start: int, stop: int) -> PackedWeight:
        """Some of the inputs or of the outputs. Slices of the inputs add up, so only the first keeps the bias."""
        codes, scales, zeros, group_index = self.unpack()
        codes, bias = codes.narrow(axis, start, stop - start), self.bias
        if axis == self.layout.grouped_axis:
            first, last = int(group_index[start:stop].min()), int(group_index[start:stop].max())
            scales, zeros, group_index = (
                scales[first : last + 1],
                zeros[first : last + 1],
                group_index[start:stop] - first,
            )
        else:
            scales, zeros = scales[:, start:stop], zeros[:, start:stop]
        if bias is not None:
            bias = bias[start:stop] if axis == OUTPUTS else None if start else bias
        return self._repacked(Unpacked(codes, scales, zeros, group_index), bias)

    @staticmethod
    def concatenate(weights: Sequence[PackedWeight], axis: int) -> PackedWeight:
        """The inverse of `slice`. Raises ValueError if the format cannot hold the result."""
        first = weights[0]
        if len({(type(weight.layout.original()), weight.layout.bits) for weight in weights}) > 1:
            raise ValueError("weights of different formats or bits cannot be concatenated")
        codes, scales, zeros, indices = zip(*(weight.unpack() for weight in weights))
        if axis == first.layout.grouped_axis:
            group_index = torch.cat([index + sum(map(len, scales[:place])) for place, index in enumerate(indices)])
        elif all(torch.equal(index.int(), indices[0].int()) for index in indices):
            group_index = indices[0]
        else:
            raise ValueError("weights that are grouped differently cannot be concatenated")
        across = int(axis != first.layout.grouped_axis)
        joined = Unpacked(torch.cat(codes, axis), torch.cat(scales, across), torch.cat(zeros, across), group_index)
        if all(weight.bias is None for weight in weights):
            return first._repacked(joined, None)
        biases = [w.scales.new_zeros(w.layout.out_features) if w.bias is None else w.bias for w in weights]
        return first._repacked(joined, torch.cat(biases) if axis == OUTPUTS else torch.stack(biases).sum(0))

    def _repacked(self, unpacked: Unpacked, bias: Tensor | None) -> PackedWeight:
        k, n = unpacked.codes.shape
        return self.pack(self.layout.resized((k, n), groups=len(unpacked.scales)), unpacked, bias)
