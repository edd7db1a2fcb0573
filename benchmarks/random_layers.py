"""A linear layer's tensors in each kind of checkpoint, with random values around 0 that are quick to draw."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from compat_patches.formats.bitsandbytes import NF4_VALUES
from tests.writers import compressed_tensors

GROUP_SIZE = 128


class Method(NamedTuple):
    settings: dict | None
    linear: Callable[[int, int], dict[str, Tensor]]  # of the inputs and the outputs


def dense(k: int, n: int) -> Tensor:
    return torch.empty(n, k, dtype=torch.float16).uniform_(-(k**-0.5), k**-0.5)


def _words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)


def _bytes(rows: int, columns: int) -> Tensor:
    return _words(rows, columns // 4).view(torch.uint8)


def _scales(k: int, *shape: int) -> Tensor:
    return (torch.rand(shape) + 0.5) * k**-0.5


def _integers(k: int, n: int, is_awq: bool) -> dict[str, Tensor]:
    groups = k // GROUP_SIZE
    # Zero points of 7 and 8 in turn centre the weights. GPTQ stores one less.
    zeros = torch.tensor([0x77777777, 0x88888888] if is_awq else [0x66666666, 0x77777777]).int()
    return {
        "qweight": _words(k, n // 8) if is_awq else _words(k // 8, n),
        "qzeros": zeros[torch.arange(groups) % 2, None].expand(groups, n // 8).contiguous(),
        "scales": (_scales(k, groups, n) / 8).half(),
    }


def _gptq(k: int, n: int, act_order: bool = False) -> dict[str, Tensor]:
    """Layers that take the same input have the same order, as in a real model."""
    order = torch.randperm(k, generator=torch.Generator().manual_seed(k)) if act_order else torch.arange(k)
    return {**_integers(k, n, is_awq=False), "g_idx": order.int() // GROUP_SIZE}


def _pack_quantized(k: int, n: int) -> dict[str, Tensor]:
    scales = (_scales(k, n, k // GROUP_SIZE) / 8).half()
    return {"weight_packed": _words(n, k // 8), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}


def _fp8(k: int, n: int) -> dict[str, Tensor]:
    codes = (_bytes(n, k) & 0xBF).view(torch.float8_e4m3fn)  # up to 1.875
    return {"weight": codes, "weight_scale_inv": _scales(k, -(-n // 128), -(-k // 128))}


def _int8(k: int, n: int) -> dict[str, Tensor]:
    return {"weight": _bytes(n, k).view(torch.int8) | 1, "weight_scale": (_scales(k, n, 1) / 128).half()}


def _nvfp4(k: int, n: int) -> dict[str, Tensor]:
    scales, second = (_bytes(n, k // 16) & 7 | 0x70).view(torch.float8_e4m3fn), torch.tensor([1000 * k**0.5])
    return {"weight_packed": _bytes(n, k // 2), "weight_scale": scales, "weight_global_scale": second}


def _mxfp4(k: int, n: int) -> dict[str, Tensor]:
    exponents = torch.randint(2, (n, k // 32)) + 124 - k.bit_length() // 2
    return {"weight_packed": _bytes(n, k // 2), "weight_scale": exponents.byte()}


def _nf4(k: int, n: int) -> dict[str, Tensor]:
    """With double quantization."""
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": [n, k]}
    state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": k**-0.5}
    return {
        "weight": _bytes(n, k // 2).view(-1, 1),
        "weight.absmax": _bytes(n, k // 64).flatten(),
        "weight.quant_map": torch.tensor(NF4_VALUES),
        "weight.nested_absmax": _scales(k, -(-n * k // 64 // 256)) / 4,
        "weight.nested_quant_map": torch.linspace(-1, 1, 256),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
    }


def _compressed(packing: str, **weights: object) -> dict:
    group = {"targets": ["Linear"], "format": packing, "weights": {"symmetric": True, **weights}}
    return {**compressed_tensors().settings, "format": packing, "config_groups": {"group_0": group}}


_INTEGERS = {"bits": 4, "group_size": GROUP_SIZE}
_GPTQ = {"quant_method": "gptq", **_INTEGERS, "sym": False}
_FP4 = {"num_bits": 4, "type": "float"}
_NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "float16"}
METHODS = {
    "fp16": Method(None, lambda k, n: {"weight": dense(k, n)}),
    "awq": Method(
        {"quant_method": "awq", **_INTEGERS, "version": "gemm", "zero_point": True},
        functools.partial(_integers, is_awq=True),
    ),
    "gptq": Method({**_GPTQ, "desc_act": False}, _gptq),
    "act-order": Method({**_GPTQ, "desc_act": True}, functools.partial(_gptq, act_order=True)),
    "compressed-tensors": Method(compressed_tensors(group_size=GROUP_SIZE).settings, _pack_quantized),
    "fp8": Method({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}, _fp8),
    "int8": Method(_compressed("int-quantized", num_bits=8, type="int", strategy="channel"), _int8),
    "nvfp4": Method(_compressed("nvfp4-pack-quantized", **_FP4, strategy="tensor_group", group_size=16), _nvfp4),
    "mxfp4": Method(_compressed("mxfp4-pack-quantized", **_FP4, strategy="group", group_size=32), _mxfp4),
    "nf4": Method({"quant_method": "bitsandbytes", "load_in_4bit": True, **_NF4}, _nf4),
}
