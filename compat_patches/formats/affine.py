"""The formats of small integer codes. Along one axis they fall into groups, each with a scale and a zero point:

    weight = (code - zero) * scale

They all declare `qweight`, `scales` and `zeros`. One that also declares `g_idx` may have act-order.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..torch_internals import version_of
from .bit_fields import ceil_div
from .fingerprint import fingerprint, is_slow_to_read, notes_on
from .layout import FLOATS, INPUTS, Cut, Layout, Tensors, TensorSpec
from .weight import PackedWeight

_WEIGHTS_PER_BLOCK = 1 << 22  # bounds the temporaries, which are several times the size of what they produce
_SMALLEST_GROUP = 32  # that a slice may split a group into. Below, the scales would take much of the memory


class AffineLayout(Layout):
    @abstractmethod
    def unpack_codes(self, qweight: Tensor, start: int, stop: int) -> Tensor:
        """The [stop - start, N] codes of these inputs. `start` is a multiple of 32."""

    @abstractmethod
    def pack_codes(self, codes: Tensor) -> Tensor: ...

    @abstractmethod
    def unpack_zeros(self, zeros: Tensor) -> Tensor: ...

    @abstractmethod
    def pack_zeros(self, zeros: Tensor) -> Tensor: ...

    def masked_codes(self, qweight: Tensor, start: int, stop: int) -> Tensor:
        """`unpack_codes` with less work: each code may stay where it is in its word, and the outputs out of order.

        The next two make up for that:  x @ codes == arrange_sums(scale_inputs(x) @ masked_codes)
        """
        return self.unpack_codes(qweight, start, stop)

    def scale_inputs(self, x: Tensor) -> Tensor:
        return x

    def arrange_sums(self, sums: Tensor) -> Tensor:
        return sums

    def scales_spec(self) -> TensorSpec:
        return TensorSpec((self.groups, self.out_features), FLOATS, (Cut(0, self.group_size), Cut(1)), castable=True)

    def plain_group_index(self, device: torch.device) -> Tensor:
        """The group of each position along the grouped axis, unless a `g_idx` says otherwise."""
        return torch.arange(self.shape[self.grouped_axis], dtype=torch.int32, device=device) // self.group_size

    def pack(self, codes: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None = None) -> PackedWeight:
        """From tensors with one number in each element."""
        self.check_sizes()
        tensors = {"qweight": self.pack_codes(codes), "scales": scales.contiguous(), "zeros": self.pack_zeros(zeros)}
        return PackedWeight(self, tensors if g_idx is None else {**tensors, "g_idx": g_idx})

    def operands(self, tensors: Tensors, act_order: bool) -> list[Tensor]:
        """(qweight, scales, zeros, g_idx). The scales stand in for a g_idx that the kernel will not read."""
        return [tensors["qweight"], tensors["scales"], tensors["zeros"], tensors["g_idx" if act_order else "scales"]]

    def is_act_order(self, tensors: Tensors) -> bool:
        """Whether g_idx says more than the plain order of groups. Raises if it is out of range."""
        g_idx = tensors.get("g_idx")
        if g_idx is None or "input_order" in tensors:
            return False
        notes = notes_on(g_idx)
        if is_followed(g_idx) and notes["act_order"][0][1:] == (self.group_size, self.groups):
            return True
        if (values := fingerprint(g_idx)) is None:
            return True  # it cannot be read now, and following g_idx is right for any order
        question = (values, self.group_size, self.groups)
        asked, answer = notes.get("act_order", (None, None))
        if asked != question:
            answer = self._read_act_order(g_idx.cpu())
            notes["act_order"] = question, answer
        notes["followed"] = version_of(g_idx) if answer and is_slow_to_read(g_idx) else None
        return bool(answer)

    def _read_act_order(self, g_idx: Tensor) -> bool:
        if torch.equal(g_idx.int(), self.plain_group_index(g_idx.device)):
            return False
        lowest, highest = int(g_idx.min()), int(g_idx.max())
        if lowest < 0 or highest >= self.groups:
            raise ValueError(
                f"g_idx holds groups {lowest} to {highest}, but scales and qzeros have groups 0 to {self.groups - 1}"
            )
        return highest > 0  # checkpoints without act-order sometimes store all zeros, as a placeholder

    def dequantize(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        dense, order = tensors["qweight"].new_empty(self.shape, dtype=dtype), tensors.get("input_order")
        for rows, block in self.dense_blocks(tensors, torch.promote_types(dtype, torch.float32), _WEIGHTS_PER_BLOCK):
            if order is None:
                dense[rows] = block
            else:
                dense[order[rows]] = block.to(dtype)
        return dense

    def dense_blocks(self, tensors: Tensors, dtype: torch.dtype, most_weights: int) -> Iterator[tuple[slice, Tensor]]:
        """Runs of inputs, each with its dense values. They are in `input_order`, if there is one."""
        qweight, is_act_order = tensors["qweight"], self.is_act_order(tensors)
        group = tensors["g_idx"].clamp(0, self.groups - 1) if is_act_order else self.plain_group_index(qweight.device)
        zeros, scales = (each.detach().to(dtype) for each in (self.unpack_zeros(tensors["zeros"]), tensors["scales"]))
        # Neighbouring rows that share a group can share its scales, with no copy for each.
        run = 1 if is_act_order else math.gcd(self.group_size, self.in_features, 32)

        def spread(per_group: Tensor, rows: slice) -> Tensor:
            if self.grouped_axis == INPUTS:
                return per_group.index_select(0, group[rows][::run])[:, None]
            return torch.unflatten(per_group[:, rows].index_select(0, group).T, 0, (-1, run))

        step = max(32, most_weights // self.out_features // 32 * 32)
        for start in range(0, self.in_features, step):
            rows = slice(start, min(start + step, self.in_features))
            block = self.unpack_codes(qweight, rows.start, rows.stop).to(dtype)
            block.unflatten(0, (-1, run)).sub_(spread(zeros, rows)).mul_(spread(scales, rows))
            yield rows, block

    def prepare_slice(
        self, tensors: Tensors, axis: int, start: int, stop: int
    ) -> tuple[Layout, Tensors, dict[str, Cut]]:
        """With act-order, a slice's inputs belong to any group, so it keeps the scales and zero points of all.

        Otherwise it takes its own groups. If it ends inside one, all are first split into smaller ones.
        """
        is_act_order, (k, _), length = self.is_act_order(tensors), self.shape, stop - start
        tensors = {name: tensor for name, tensor in tensors.items() if name != "g_idx" or is_act_order}
        if axis != self.grouped_axis:
            return super().prepare_slice(tensors, axis, start, stop)
        if is_act_order:
            layout, _, cuts = super().prepare_slice(tensors, axis, start, stop)
            layout = replace(layout, group_size=ceil_div(length, self.groups))
            # A g_idx of nothing but zeros would be read as a placeholder.
            if layout.groups != self.groups or not tensors["g_idx"][start:stop].any():
                raise ValueError(f"{length} inputs do not fit act-order with group_size={self.group_size}")
            return layout, tensors, {name: cuts[name] for name in ("qweight", "g_idx")}
        group_size = min(self.group_size, k)
        smaller = math.gcd(group_size, start, stop)
        if smaller < min(_SMALLEST_GROUP, group_size, length):
            raise ValueError(f"{length} inputs do not fit group_size={self.group_size}")
        for name in ("scales", "zeros"):
            tensors[name] = tensors[name].repeat_interleave(group_size // smaller, 0)[: ceil_div(k, smaller)]
        return Layout.prepare_slice(replace(self, group_size=smaller), tensors, axis, start, stop)

    def joined(self, tensors: Tensors, share: Layout) -> Tensors:
        if len(tensors["scales"]) == self.groups:
            return tensors
        step = min(self.group_size, self.in_features) // share.group_size
        return {**tensors, **{name: tensors[name][::step] for name in ("scales", "zeros")}}


def is_followed(g_idx: Tensor) -> bool:
    """Whether a GPU's kernels read this g_idx itself, and torch has counted no write since its range was checked.

    Each launch takes its address, after which a fingerprint would wait for the GPU. None is needed, since those
    kernels are right for any order.
    """
    return bool(notes_on(g_idx).get("followed") == version_of(g_idx))


def read_again(g_idx: Tensor) -> None:
    """Has the next question about this g_idx look at its values."""
    notes_on(g_idx).pop("followed", None)
