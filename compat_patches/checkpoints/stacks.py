"""Files in which one tensor holds a projection of all the experts of a block. Each expert's layer is a view of it.

    experts.gate_up_proj_blocks         gpt-oss                             [E, 2 I, H / 32, 16]
    experts.gate_up_proj                transformers 5, FBGEMM, ModelOpt    [E, 2 I, H], or [E, H, 2 I]
    experts.gate_up_proj.weight_packed  compressed-tensors                  [E, 2 I, H * bits / 32]

The first two are the model's own parameter, quantized, so gate and up lie in them as the family has them. The last is
made of separate layers, each of whose tensors it joins end to end.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from ..formats.storage import CODES

_STACK = re.compile(r"(.*\.experts)\.((?:gate_up|gate|up|down)_proj|w[123])(?:([._])(\w+))?")
_AFTER_UNDERSCORE = {
    **dict.fromkeys(("", "blocks"), CODES),
    **dict.fromkeys(("scale", "scales"), "weight_scale"),
    "scale_inv": "weight_scale_inv",
}
HALVES, ALTERNATE, WHOLE = "halves", "alternate", "whole"  # which rows each projection gets


class Stack(NamedTuple):
    """One such tensor. Pickles name this class."""

    key: str  # in the file, after `experts.`
    shape: tuple[int, ...]
    experts: int
    projections: tuple[str, ...]
    name: str  # within a layer
    is_parameter: bool  # of the model, in its order
    is_transposed: bool
    cut: str

    def piece(self, stack: Tensor, expert: int, projection: str) -> Tensor:
        """A view. One number may serve all the experts, and one row both projections."""
        own = stack if stack.numel() == 1 else stack[expert]
        own = own.flatten(1) if self.name == CODES else own
        own = own.T if self.is_transposed and own.dim() == 2 else own
        if self.cut == WHOLE:
            return own
        place = self.projections.index(projection)
        return own[place::2] if self.cut == ALTERNATE else own.tensor_split(2)[place]

    @property
    def is_shared(self) -> bool:
        """Whether several layers get the same piece."""
        return self.shape[:1] != (self.experts,) or (self.cut == WHOLE and len(self.projections) > 1)


class Origin(NamedTuple):
    """Where a file has a tensor that a layer calls otherwise."""

    key: str
    stack: Stack | None = None
    expert: int = 0
    projection: str = ""

    def take(self, stored: Tensor) -> Tensor:
        if self.stack is None:
            return stored
        piece = self.stack.piece(stored, self.expert, self.projection)
        return piece.clone() if self.stack.is_shared else piece


def is_narrow(tensor: Tensor) -> bool:
    """Whether a tensor that has the name of a dense weight holds codes."""
    return tensor.dim() > 1 and tensor.element_size() == 1


def pieces_of_stacks(tensors: Mapping[str, Tensor], interleaves: bool) -> Iterator[tuple[str, Origin]]:
    """By the key that each would have in a file of separate experts. `interleaves` if the family's parameter does."""
    groups: dict[tuple[str, str], dict[str, re.Match[str]]] = defaultdict(dict)
    for found in filter(None, map(_STACK.fullmatch, tensors)):
        block, projection, separator, name = found.groups("")
        name = {"weight": CODES}.get(name, name) if separator == "." else _AFTER_UNDERSCORE.get(name, name)
        groups[block, projection][name] = found
    codes = {place: own for place, group in groups.items() if (own := _codes_in(group, tensors)) is not None}
    for (block, projection), own in codes.items():
        is_transposed = _is_transposed(codes.get((block, "gate_up_proj")), codes.get((block, "down_proj")))
        projections = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        for name, found in groups[block, projection].items():
            key, shape, is_parameter = found[0], tuple(tensors[found[0]].shape), found[3] != "."
            if shape[:1] != own.shape[:1] and tensors[key].numel() != 1:
                raise ValueError(f"{key} has shape {shape}, but its block has {len(own)} experts")
            stack = Stack(key[len(block) + 1 :], shape, len(own), projections, name, is_parameter, is_transposed, WHOLE)
            if len(projections) > 1 and stack.piece(tensors[key], 0, "").shape[:1] not in ((), (1,)):
                stack = stack._replace(cut=ALTERNATE if interleaves and is_parameter else HALVES)
            for expert in range(len(own)):
                yield from (
                    (f"{block}.{expert}.{each}.{name}", Origin(key, stack, expert, each)) for each in projections
                )


def _codes_in(group: Mapping[str, re.Match[str]], tensors: Mapping[str, Tensor]) -> Tensor | None:
    """None if these experts are dense."""
    for name in group.keys() & {CODES, "weight_packed"}:
        tensor = tensors[group[name][0]]
        if tensor.dim() > 2 and (is_narrow(tensor) or not tensor.is_floating_point()):
            return tensor
    return None


def _is_transposed(gate_up: Tensor | None, down: Tensor | None) -> bool:
    """Whether they are [E, H, 2 I] and [E, I, H], with one code in a byte or two. No other order has these shapes."""
    if gate_up is None or down is None or gate_up.dim() != 3 or down.dim() != 3:
        return False
    (_, hidden, both), (_, inner, outputs) = gate_up.shape, down.shape
    return any((both, outputs) == (2 * inner * codes, hidden * codes) for codes in (1, 2))
