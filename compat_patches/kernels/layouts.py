"""The packed formats, and the check that a set of tensors really is one of them.

The weight is K inputs by N outputs, and a value is (code - zero) * scale.

AWQ   qweight int32 [K, N/8], zeros int32 [groups, N/8], scales [groups, N].
      The nibbles of a word, lowest first, are columns 0 2 4 6 1 3 5 7.
GPTQ  qweight int32 [K*bits/32, N], zeros int32 [groups, N*bits/32], scales [groups, N], g_idx [K].
      Both are streams of fields, lowest bit first. The zero is (stored + zero_offset) mod 2**bits.
HQQ   qweight uint8 [N*bits/8, K], or at 3 bits int32 [ceil(N/10), K]; float zeros and scales [groups, K].
      A word's first column is its highest field. Column n belongs to group n mod groups.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

SUPPORTED_BITS = {"awq": (4,), "gptq": (2, 3, 4, 8), "hqq": (2, 3, 4)}


class Layout(NamedTuple):
    format: str
    bits: int
    in_features: int
    out_features: int
    group_size: int
    zero_offset: int = 0

    @property
    def groups(self) -> int:
        grouped = self.out_features if self.format == "hqq" else self.in_features
        return ceil_div(grouped, self.group_size)

    @property
    def codes_per_hqq_word(self) -> int:
        return 10 if self.bits == 3 else 8 // self.bits


class Packed(NamedTuple):
    """One layer's weight, in the order in which every function here takes it."""

    layout: Layout
    qweight: Tensor
    scales: Tensor
    zeros: Tensor
    g_idx: Tensor | None
    bias: Tensor | None


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def is_readable(tensor: Tensor) -> bool:
    """Whether a kernel can read the tensor where it is."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def readable(tensor: Tensor) -> Tensor:
    return tensor if is_readable(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def check_weights(layout: Layout, qweight: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None) -> None:
    """Raises unless the tensors have the layout's shapes and types and share a device."""
    _check_sizes(layout)
    _, bits, k, n, _, _ = layout
    if layout.format == "awq":
        words, word_type, zeros_width, scales_width = (k, n // 8), torch.int32, n // 8, n
    elif layout.format == "gptq":
        words, word_type, zeros_width, scales_width = (k * bits // 32, n), torch.int32, n * bits // 32, n
    else:
        words = (ceil_div(n, layout.codes_per_hqq_word), k)
        word_type, zeros_width, scales_width = torch.int32 if bits == 3 else torch.uint8, k, k
    _check_tensor(layout, "qweight", qweight, words, word_type, qweight)
    _check_tensor(layout, "scales", scales, (layout.groups, scales_width), None, qweight)
    if layout.format == "hqq":
        _check_tensor(layout, "zeros", zeros, (layout.groups, zeros_width), None, qweight)
    else:
        _check_tensor(layout, "qzeros", zeros, (layout.groups, zeros_width), torch.int32, qweight)
    if g_idx is not None:
        index_type = torch.int64 if g_idx.dtype == torch.int64 else torch.int32
        _check_tensor(layout, "g_idx", g_idx, (k,), index_type, qweight)


def check_bias(layout: Layout, bias: Tensor | None, qweight: Tensor) -> None:
    if bias is not None:
        _check_tensor(layout, "bias", bias, (layout.out_features,), None, qweight)


def check_input(layout: Layout, x: Tensor, qweight: Tensor) -> None:
    _check_tensor(layout, "the input", x, (*x.shape[:-1], layout.in_features), None, qweight)


def is_act_order(layout: Layout, g_idx: Tensor) -> bool:
    """Whether g_idx says more than `k // group_size`. Reads it on the host, and raises if it is out of range."""
    index = g_idx.cpu()
    lowest, highest = int(index.min()), int(index.max())
    if lowest < 0 or highest >= layout.groups:
        raise ValueError(
            f"g_idx holds groups {lowest} to {highest}, but scales and qzeros have groups 0 to {layout.groups - 1}"
        )
    # Checkpoints without act-order sometimes store all zeros, as a placeholder.
    return highest > 0 and not torch.equal(index, torch.arange(len(index), device="cpu").to(index) // layout.group_size)


def _check_sizes(layout: Layout) -> None:
    name, bits, k, n, group_size, _ = layout
    if bits not in SUPPORTED_BITS[name]:
        supported = ", ".join(map(str, SUPPORTED_BITS[name]))
        raise ValueError(f"{name.upper()} weights of {bits} bits are not supported; the choices are {supported}")
    if min(k, n, group_size) < 1:
        raise ValueError(f"{_describe(layout)}: sizes must be positive")
    k_unit, n_unit = {"awq": (group_size, 8), "gptq": (32, 32), "hqq": (1, group_size)}[name]
    if k % k_unit or n % n_unit:
        raise ValueError(f"{_describe(layout)}: inputs must be a multiple of {k_unit} and outputs of {n_unit}")


def _check_tensor(
    layout: Layout, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None, qweight: Tensor
) -> None:
    """A dtype of None admits any float."""
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but {_describe(layout)} needs {shape}"
            + ("" if tensor is qweight else f"; qweight has shape {tuple(qweight.shape)}")
        )
    if not (tensor.is_floating_point() if dtype is None else tensor.dtype == dtype):
        raise TypeError(f"{name} is {tensor.dtype}, but {_describe(layout)} needs {dtype or 'a floating-point type'}")
    if tensor.device != qweight.device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} is on {tensor.device} "
            f"and qweight is on {qweight.device}"
        )


def _describe(layout: Layout) -> str:
    return (
        f"a {layout.bits}-bit {layout.format.upper()} layer with {layout.in_features} inputs, "
        f"{layout.out_features} outputs and group size {layout.group_size}"
    )
