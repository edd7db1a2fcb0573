"""The kernels that are compared. Each builds, from a shape, a layer and the exact weight that it holds."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from compat_patches.checkpoints.build import pack_layers
from compat_patches.checkpoints.dialects import DIALECTS
from compat_patches.checkpoints.files import Checkpoint
from compat_patches.checkpoints.fill import Place, fill
from compat_patches.formats import PackedWeight
from compat_patches.layers.functional import dense_weight
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.passes.prepare import prepare
from tests import writers
from tests.kernels.calls import packed
from tests.oracle import load_into, random_weight
from tests.row_oracle import random_rows

Built = tuple[nn.Module, Tensor]


class Contender(NamedTuple):
    name: str
    build: Callable[[int, int], Built]
    patched: bool = False
    dtype: torch.dtype = torch.float16


class Functional(nn.Module):
    """Holds a function's tensors as buffers, so that `deepcopy` makes copies of them."""

    def __init__(self, function: Callable[..., Tensor], *tensors: Tensor) -> None:
        super().__init__()
        self.function = function
        for index, tensor in enumerate(tensors):
            self.register_buffer(f"tensor{index}", tensor)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self._buffers.values())


def import_layers(name: str) -> ModuleType:
    """Skips the library's own `__init__`: the two libraries' model code needs different releases of transformers."""
    root = name.partition(".")[0]
    if root not in sys.modules:
        sys.modules[root] = importlib.util.module_from_spec(importlib.util.find_spec(root))
    return importlib.import_module(name)


def dense(k: int, n: int) -> Built:
    layer = nn.Linear(k, n, bias=False, device="cuda", dtype=torch.float16)
    return layer, layer.weight.T.double()


def awq(k: int, n: int, group_size: int = 128, dtype: torch.dtype = torch.float16) -> Built:
    weight = random_weight("awq", k, n, group_size, dtype=dtype, device="cuda")
    layer = import_layers("awq.modules.linear.gemm").WQLinear_GEMM(4, group_size, k, n, False, "meta")
    return load_into(layer, weight), weight.dense


def gptq(k: int, n: int, bits: int = 4, act_order: bool = False, dtype: torch.dtype = torch.float16) -> Built:
    weight = random_weight("gptq", k, n, 128, bits, dtype=dtype, device="cuda", act_order=act_order)
    back_end = import_layers(f"auto_gptq.nn_modules.qlinear.qlinear_{'cuda' if act_order else 'cuda_old'}")
    layer = back_end.QuantLinear(bits, 128, 128, 32, False)  # small, since it fills its buffers in Python
    layer.infeatures, layer.outfeatures = k, n
    return load_into(layer, weight), weight.dense


def sorted_act_order(k: int, n: int) -> Built:
    """Our own layer, as a load leaves it."""
    weight = random_weight("gptq", k, n, 128, device="cuda", act_order=True)
    layer, dense = QuantizedLinear(packed(weight)), weight.dense
    del weight  # a layer sorts only tensors that are its alone
    prepare(layer)
    return layer, dense


def dequantized(k: int, n: int) -> Built:
    """Our kernel that dequantizes the weight, and then cuBLAS, at any number of rows."""
    weight = random_weight("awq", k, n, 128, device="cuda")
    layout = packed(weight).layout

    def multiply(x: Tensor, *tensors: Tensor) -> Tensor:
        return x @ dense_weight(PackedWeight(layout, dict(zip(layout.tensor_specs(), tensors))), x.dtype)

    return Functional(multiply, weight.qweight, weight.scales, weight.zeros), weight.dense


def hqq(k: int, n: int, bits: int, group_size: int) -> Built:
    weight = random_weight("hqq", k, n, group_size, bits, device="cuda")
    kernels, width = importlib.import_module("src.triton_kernels"), (n,) if bits == 3 else ()

    def launch(x: Tensor, *tensors: Tensor) -> Tensor:
        return getattr(kernels, f"triton_matmul{bits}_transpose")(group_size, x, *tensors, *width)

    return Functional(launch, weight.qweight, weight.scales, weight.zeros), weight.dense


def as_loaded(writer: writers.Writer, k: int, n: int) -> Built:
    """The layer that our loader makes of this tool's tensors."""
    tensors, exact = writer.pack("0", torch.randn(n, k, device="cuda") * 0.02)
    checkpoint = Checkpoint("", {f"0.{name}": tensor for name, tensor in tensors.items()})
    model = nn.Sequential(nn.Linear(k, n, bias=False, device="meta"))
    scheme = DIALECTS[writer.settings["quant_method"]](writer.settings)
    (layer,), _ = pack_layers(model, checkpoint, {key: key for key in checkpoint.tensors}, scheme)
    fill([(layer, Place(torch.device("cuda"), is_offloaded=False))])
    return layer.module, exact.T


def symmetric_codes(k: int, n: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Codes [N, K], scales [N, K/128] and the weight, for the peers that repack."""
    codes = torch.randint(0, 16, (n, k), dtype=torch.uint8, device="cuda")
    scales = (torch.rand(n, k // 128, device="cuda") * 0.005 + 0.002).to(dtype)
    return codes, scales, ((codes.double() - 8) * scales.double().repeat_interleave(128, 1)).T


def tinygemm(k: int, n: int) -> Built:
    codes, scales, exact = symmetric_codes(k, n, torch.bfloat16)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    groups = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
    return Functional(
        lambda x, packed, groups: torch._weight_int4pack_mm(x, packed, 128, groups), packed, groups
    ), exact


def gemlite(k: int, n: int) -> Built:
    from gemlite import DType, GemLiteLinear

    codes, scales, exact = symmetric_codes(k, n, torch.float16)
    layer = GemLiteLinear(4, 128, k, n, input_dtype=DType.FP16, output_dtype=DType.FP16)
    layer.pack(codes, scales.reshape(-1, 1), torch.full_like(scales, 8).reshape(-1, 1), None)
    return layer, exact


def in_rows(kind: str, k: int, n: int) -> Built:
    weight, exact = random_rows(kind, k, n, "cuda")
    return QuantizedLinear(weight), exact


def bitsandbytes(k: int, n: int) -> Built:
    """NF4 with double quantization, as QLoRA has it."""
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(k, n, False, torch.float16, quant_type="nf4", device="meta")
    with torch.cuda.stream(torch.cuda.default_stream()):  # bitsandbytes quantizes there, whichever is current
        values = torch.randn(n, k, device="cuda", dtype=torch.float16) * 0.02
        layer.weight = bnb.nn.Params4bit(values, False, quant_type="nf4", module=layer).to("cuda")
    torch.cuda.synchronize()
    return layer, bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state).T.double()


def humming_awq(k: int, n: int) -> Built:
    weight = random_weight("awq", k, n, 128, device="cuda")
    tensors = {"qweight": weight.qweight, "scales": weight.scales, "qzeros": weight.zeros}
    return humming({"quant_method": "awq", "bits": 4, "group_size": 128}, tensors, weight.dense, torch.float16)


def humming_rows(kind: str, settings: dict, names: tuple[str, ...], k: int, n: int) -> Built:
    weight, exact = random_rows(kind, k, n, "cuda")
    return humming(settings, dict(zip(names, weight.tensors.values())), exact, torch.bfloat16)


def humming(settings: dict, stored: dict[str, Tensor], exact: Tensor, dtype: torch.dtype) -> Built:
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    layer = HummingLayer(*exact.shape[::-1], settings, torch_dtype=dtype).cuda()
    layer.load_from_tensors({name: torch.atleast_1d(tensor) for name, tensor in stored.items()})
    layer.transform()
    config = layer.humming_config

    @functools.cache
    def tuning(rows: int) -> str:
        """Its own choice of kernel, but with launches that overlap, as ours do."""
        overlaps = torch.cuda.get_device_capability() >= (9, 0)
        return json.dumps({**get_heuristics_config(config, rows), "use_pdl": overlaps})

    names = ("weight", "weight_scale", "zero_point", "weight_scale_2", "locks")
    held = {name: tensor.detach() for name in names if (tensor := getattr(layer, name, None)) is not None}

    def launch(x: Tensor, *tensors: Tensor) -> Tensor:
        return humming_forward(config, x, **dict(zip(held, tensors)), tuning_config=tuning(len(x)))

    return Functional(launch, *held.values()), exact


def installed(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


FP16 = Contender("fp16", dense)
DEQUANTIZED = Contender("Dequantizing, then cuBLAS", dequantized)


def ours() -> list[Contender]:
    libraries = {"awq": Contender("AWQ, ours", awq, True), "auto_gptq": Contender("GPTQ, ours", gptq, True)}
    return [contender for library, contender in libraries.items() if installed(library)]


def peers() -> list[Contender]:
    libraries = {
        "awq": Contender("AutoAWQ", awq),
        "auto_gptq": Contender("auto-gptq", gptq),
        "torch": Contender("tinygemm (bf16)", tinygemm, dtype=torch.bfloat16),
        "gemlite": Contender("GemLite", gemlite),
        "humming": Contender("Humming", humming_awq),
    }
    return [contender for library, contender in libraries.items() if installed(library)] + [DEQUANTIZED]


def options() -> list[Contender]:
    bf16, partial = torch.bfloat16, functools.partial
    found = [Contender("GPTQ, act-order", sorted_act_order, True)]
    if installed("awq"):
        found.append(Contender("AWQ, bf16", partial(awq, dtype=bf16), True, bf16))
        found.append(Contender("AWQ, group 32", partial(awq, group_size=32), True))
    if installed("auto_gptq"):
        found.append(Contender("GPTQ, bf16", partial(gptq, dtype=bf16), True, bf16))
        found.append(Contender("GPTQ, act-order, auto-gptq's layer", partial(gptq, act_order=True), True))
        found += [Contender(f"GPTQ, {bits} bits", partial(gptq, bits=bits), True) for bits in (2, 3, 8)]
    return found


def formats() -> list[Contender]:
    """All at 4 bits. The last two have the group size that is HQQ's default."""
    tools = {
        "GPTQ": writers.gptq(group_size=128),
        "compressed-tensors": writers.compressed_tensors(group_size=128),
        "auto-round": writers.auto_round(group_size=128),
        "HQQ": writers.hqq(group_size=128),
        "GPTQ, group 64": writers.gptq(group_size=64),
        "HQQ, group 64": writers.hqq(group_size=64),
    }
    return [Contender(name, functools.partial(as_loaded, writer), True) for name, writer in tools.items()]


def floats_and_bytes() -> list[Contender]:
    """The formats that are stored row by row, in bfloat16 if the GPU has it, and bitsandbytes' layer in float16."""
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    kinds = {
        "NVFP4": ("nvfp4-multiplied", {"quant_method": "modelopt", "quant_algo": "nvfp4"}, "weight_scale"),
        "MXFP4": ("mxfp4", {"quant_method": "mxfp4"}, "weight_scale"),
        "FP8 by block": ("fp8-block", {"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv"),
        "FP8 by channel": ("fp8-channel", None, ""),
        "int8": ("int8", None, ""),
    }
    found = [Contender("NF4, ours", bitsandbytes, True), Contender("NF4, bitsandbytes", bitsandbytes)]
    found *= installed("bitsandbytes")
    for name, (kind, settings, scales) in kinds.items():
        found.append(Contender(f"{name}, ours", functools.partial(in_rows, kind), True, dtype))
        if settings and installed("humming"):
            build = functools.partial(humming_rows, kind, settings, ("weight", scales, "weight_scale_2"))
            found.append(Contender(f"{name}, Humming", build, dtype=torch.bfloat16))
    return found


def mixtral_offloading() -> list[Contender]:
    """The group sizes are those of that project's demo."""
    return [
        Contender(f"HQQ {bits} bits, {whose}", functools.partial(hqq, bits=bits, group_size=group_size), patched)
        for bits, group_size in ((4, 64), (3, 64), (2, 16))
        for whose, patched in (("ours", True), ("mixtral-offloading", False))
    ]
