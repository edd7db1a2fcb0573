"""The inputs of one step, and the sizes to which they are padded so that few graphs serve all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """New tokens for each sequence of a KV cache."""

    tokens: Tensor  # [sequences, width]
    counts: Sequence[int] | None = None  # how many of each row are real, from the left. By default all
    positions: Tensor | None = None  # [..., sequences, width]. By default each sequence's length counts on
    mask: Tensor | None = None  # [sequences, position], nonzero for the tokens that may be attended to, new ones too
    extras: Mapping[str, Any] = {}  # the model's other arguments: tensors, and plain values
    padded_width: int | None = None  # by default the runner chooses it. 0 for no padding at all

    def tensors(self) -> dict[str, Tensor]:
        """Those that the model's own code reads."""
        named = {"tokens": self.tokens, "positions": self.positions, **self.extras}
        return {name: value for name, value in named.items() if isinstance(value, Tensor)}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Batch:
        extras = {name: tensors.get(name, value) for name, value in self.extras.items()}
        return Batch(tensors["tokens"], None, tensors["positions"], None, extras)

    def padded_shapes(self) -> dict[str, tuple[int, ...]]:
        """A tensor with a value for each token ends in [sequences or 1, width], and one for each column is [width]."""
        sequences, width = self.tokens.shape
        rows, columns = bucket(sequences), self.padded_width or width_bucket(width)
        ends: dict[tuple[int, ...], tuple[int, ...]] = {(1, width): (1, columns), (width,): (columns,)}
        ends[sequences, width] = rows, columns
        shapes = {name: tuple(tensor.shape) for name, tensor in self.tensors().items()}
        has_unknown_axes = any(shape[-2:] not in ends for shape in shapes.values())
        if self.padded_width == 0 or has_unknown_axes:
            return shapes
        return {name: shape[:-2] + ends[shape[-2:]] for name, shape in shapes.items()}


def bucket(size: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48 or 64. Larger steps are bound by arithmetic, and get less."""
    power = 1 << size.bit_length()
    step = max(1, min(power // 4, max(16, power // 16)))
    return size + -size % step


def width_bucket(tokens: int) -> int:
    """Rounds up to 1, 8, 16, 32 and so on. These are coarse, since one replay must share the cost of a capture."""
    return 1 if tokens == 1 else max(8, 1 << (tokens - 1).bit_length())
