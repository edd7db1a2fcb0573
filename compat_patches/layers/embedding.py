"""A packed table of embeddings. It is the weight of a layer with an output for each token."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import OUTPUTS, GptqLayout, Layout, PackedWeight, RowLayout
from ..formats.bit_fields import extract
from ..formats.eight_bit import EightBitLayout


class PackedLookUp(nn.Embedding):
    """Comes just before `nn.Embedding` among a packed module's classes, so that a family's `forward` still runs."""

    def forward(self: Any, input: Tensor) -> Tensor:
        if self.max_norm is not None or not can_look_up(self.layout):  # the first writes to the weight, which raises
            return super().forward(input)
        weight, shape = self._read(None)[0], (*input.shape, self.embedding_dim)
        if not input.numel():
            return torch.empty(shape, dtype=self.dense_dtype, device=weight.device)
        return _outputs(weight, input.flatten()).dequantize(self.dense_dtype).T.contiguous().view(shape)


def can_look_up(layout: Layout) -> bool:
    return isinstance(layout, RowLayout) or (type(layout) is GptqLayout and layout.bits != 3)


def _outputs(weight: PackedWeight, ids: Tensor) -> PackedWeight:
    """The weight that has only these outputs, still packed."""
    layout, tensors = replace(weight.layout, out_features=len(ids)), dict(weight.tensors)
    if isinstance(layout, EightBitLayout):
        layout = replace(layout, block_rows=min(layout.block_rows, 1))
        tensors["scales"] = tensors["scales"].reshape(-1, layout.groups)
    for name, spec in weight.layout.tensor_specs().items():
        if name in tensors and (cut := spec.cuts[OUTPUTS]):
            tensors[name] = _select(tensors[name], cut.dim, ids // cut.weights)
    if isinstance(layout, GptqLayout):  # each id has got the word that holds its zero point
        zeros = extract(tensors["zeros"], ids.int() % (32 // layout.bits) * layout.bits, layout.bits)
        tensors["zeros"] = layout.pack_zeros(zeros + layout.zero_offset)
    return PackedWeight(layout, tensors)


def _select(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    """Not every release of torch can index floats of one byte."""
    plain = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return plain.index_select(dim, index).view(tensor.dtype)
