"""The inverse of `Checkpoint.by_layer`: gives a model's tensors the names and stacks that its checkpoint had."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...formats.storage import CODES
from ..files import first_of
from ..stacks import Stack

_IN_AN_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.(\w+)")
_Pieces = dict[tuple[int, str], Tensor]  # by expert and projection


class StoredNames:
    """Takes the shards of one save in turn. A stack goes into the shard that brings its last piece."""

    def __init__(self, model: nn.Module) -> None:
        # The saver may have renamed a block, so it is known by the numbers in its path.
        self._stacks = {
            (numbers_in(path), projection, stack.name): stack
            for path, experts in model.named_modules()
            for stack in vars(experts).get("stored_stacks", ())
            for projection in stack.projections
            if stack.experts == len(experts._modules)
        }
        self._waiting: dict[tuple[str, Stack], _Pieces] = defaultdict(dict)

    def translate(self, shard: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stored = {}
        for key, tensor in shard.items():
            found = _IN_AN_EXPERT.fullmatch(key)
            stack = found and self._stacks.get((numbers_in(found[1]), found[3], found[4]))
            if found is None or stack is None:
                stored[key.removesuffix(CODES) + "weight" if key.endswith(CODES) else key] = tensor
                continue
            place = f"{found[1]}.{stack.key}", stack
            self._waiting[place][int(found[2]), found[3]] = tensor
            if len(self._waiting[place]) == stack.experts * len(stack.projections):
                stored[place[0]] = _stacked(*place, self._waiting.pop(place))
        return stored

    def require_complete(self) -> None:
        if self._waiting:
            raise ValueError(
                f"Cannot save {first_of(key for key, _ in self._waiting)}: some experts' parts are missing."
            )


def numbers_in(path: str) -> tuple[str, ...]:
    return tuple(filter(str.isdigit, path.split(".")))


def _stacked(key: str, stack: Stack, pieces: _Pieces) -> Tensor:
    stacked = torch.empty(stack.shape, dtype=next(iter(pieces.values())).dtype, device="cpu")
    for place, piece in pieces.items():
        stack.piece(stacked, *place).copy_(piece.detach())
    if stack.is_shared and any(
        stack.piece(stacked, *place).tolist() != each.tolist() for place, each in pieces.items()
    ):
        raise ValueError(f"Cannot save {key}: several layers share it in the checkpoint, and their values now differ.")
    return stacked
