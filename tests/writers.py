"""Rounds a weight and stores it as each tool does. Shares no code with the product or with the tools."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.oracle import pack_stream


class Writer(NamedTuple):
    settings: dict  # the `quantization_config`
    pack: Callable  # from a layer's name and its [N, K] weight, to its tensors and the float64 weight that they hold


def rounded(weight, bits, group_size, symmetric=False, act_order=False, whole_zeros=True):
    """Codes [N, K], zero points and scales [N, groups], each input's group, and the exact weight."""
    (n, k), top = weight.shape, 2**bits - 1
    size = k if group_size == -1 else group_size
    # As with real tools, layers that take the same input get the same order.
    places = torch.randperm(k, generator=torch.Generator().manual_seed(k)) if act_order else torch.arange(k)
    group = places.to(weight.device) // size
    groups = weight.float()[:, group.argsort()].view(n, -1, size)
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).clamp(min=1e-5).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).clamp(0, top)
    if whole_zeros and not symmetric:
        zeros[::5, 0] = 0  # which is where the ways to store a zero point part
    zeros = zeros.round().int() if whole_zeros else zeros.half()
    codes = (weight.float() / scales[:, group] + zeros[:, group]).round().clamp(0, top).int()
    return codes, zeros, scales, group.int(), (codes - zeros.double()[:, group]) * scales.double()[:, group]


def compressed_tensors(bits=4, group_size=32, symmetric=True, act_order=False, int8_zeros=False, eight_bits=None):
    """The layers whose names end in `eight_bits` get a config group of their own, by channel."""

    def config_group(target, bits, size):
        sizes = {"strategy": "channel", "group_size": None} if size == -1 else {"strategy": "group", "group_size": size}
        order = "group" if act_order else None
        weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "actorder": order, **sizes}
        return {"targets": [target], "weights": weights, "input_activations": None, "output_activations": None}

    def pack(name, weight):
        own, size = (8, -1) if eight_bits and name.endswith(eight_bits) else (bits, group_size)
        codes, zeros, scales, group, exact = rounded(weight, own, size, symmetric, act_order)
        shape = torch.tensor(weight.shape)
        tensors = {"weight_packed": pack_stream(codes, own), "weight_scale": scales, "weight_shape": shape}
        if not symmetric:
            signed = (zeros - 2 ** (own - 1)).to(torch.int8)
            tensors["weight_zero_point"] = signed if int8_zeros else pack_stream(zeros.T, own).T
        return {**tensors, **({"weight_g_idx": group} if act_order else {})}, exact

    groups = {"group_0": config_group("Linear", bits, group_size)}
    groups |= {"group_1": config_group(f"re:.*{eight_bits}$", 8, -1)} if eight_bits else {}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    return Writer({**settings, "config_groups": groups, "ignore": ["lm_head"]}, pack)


def gptq(bits=4, group_size=32, sym=False, offset=1, word_offsets=None, eight_bits=None, **settings):
    """`offset` is taken off each zero point. `word_offsets` are instead taken off their packed words, in turn."""

    def pack(name, weight):
        own = 8 if eight_bits and name.endswith(eight_bits) else bits
        codes, zeros, scales, group, exact = rounded(weight, own, group_size, sym)
        qzeros = pack_stream((zeros.T - (0 if word_offsets else offset)) % 2**own, own)
        if word_offsets:
            qzeros = (qzeros.view(-1, len(word_offsets)) - torch.tensor(word_offsets)).int().view_as(qzeros)
        return {"qweight": pack_stream(codes, own).T, "qzeros": qzeros, "scales": scales.T, "g_idx": group}, exact

    return Writer({"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, **settings}, pack)


def auto_round(packing_format="auto_round:auto_gptq", sym=True, eight_bits=None, **options):
    rules = {f".*{eight_bits}": {"bits": 8}} if eight_bits else {}
    settings = {"quant_method": "auto-round", "packing_format": packing_format, "extra_config": rules}
    writer = gptq(sym=sym, eight_bits=eight_bits, **settings, **options)

    def pack(name, weight):
        tensors, exact = writer.pack(name, weight)
        del tensors["g_idx"]
        return tensors, exact

    return writer._replace(pack=pack)


def hqq(nbits=4, group_size=32, axis=1):
    def pack(name, weight):
        rows = weight.reshape(-1, group_size) if axis else weight.reshape(group_size, -1).T
        codes, zero, scale, _, exact = rounded(rows, nbits, -1, whole_zeros=False)
        codes, zero, scale, exact = (tensor if axis else tensor.T for tensor in (codes, zero, scale, exact))
        bands = 10 if nbits == 3 else 8 // nbits
        codes = torch.nn.functional.pad(codes, (0, 0, 0, -len(codes) % bands))
        words = sum(band << nbits * (bands - 1 - place) for place, band in enumerate(codes.chunk(bands)))
        records = {"nbits": nbits, "group_size": group_size, "axis": axis, "shape": weight.shape}
        tensors = {"W_q": words.to(torch.int32 if nbits == 3 else torch.uint8), "scale": scale, "zero": zero}
        return {**tensors, **{key: torch.tensor(value) for key, value in records.items()}}, exact.reshape(weight.shape)

    weights = {"nbits": nbits, "group_size": group_size, "axis": axis, "channel_wise": True, "view_as_float": False}
    return Writer({"quant_method": "hqq", "quant_config": {"weight_quant_params": weights}}, pack)


# FP8, int8 and FP4. Each of these rounds a weight to its codes, its scales, and the float64 weight that they hold.

E4M3, E2M1 = torch.float8_e4m3fn, torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()


def by_blocks(weight, block, largest, scale_dtype):
    """The scales, and each weight's own. A side of None is the whole. uint8 stands for powers of two."""
    rows, columns = (side or size for side, size in zip(block, weight.shape))
    peaks = torch.nn.functional.max_pool2d(weight.abs().double()[None], (rows, columns), ceil_mode=True)[0] / largest
    scales = (peaks.log2().ceil() + 127 if scale_dtype is torch.uint8 else peaks).to(scale_dtype)
    exact = 2 ** (scales.double() - 127) if scale_dtype is torch.uint8 else scales.double()
    return scales, exact.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]


def eight_bit(weight, block=(None, None), dtype=E4M3, scale_dtype=torch.float32):
    scales, own = by_blocks(weight, block, 440 if dtype is E4M3 else 126, scale_dtype)
    codes = (weight / own if dtype is E4M3 else (weight / own).round()).to(dtype)
    return codes, scales, codes.double() * own


def fp4(weight, group_size=32, scale_dtype=torch.uint8, unit=1.0):
    scales, own = by_blocks(weight.double() / unit, (1, group_size), 6, scale_dtype)
    sizes = ((weight / unit / own).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (weight < 0)).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales, E2M1[sizes] * torch.where(weight < 0, -own, own) * unit


def named(rounding, names, settings, **others):
    """`names` are those of the codes and the scales. `others` are further tensors, the same in every layer."""

    def pack(name, weight):
        *tensors, exact = rounding(weight)
        return {**dict(zip(names, tensors)), **{key: torch.tensor(value) for key, value in others.items()}}, exact

    return Writer(settings, pack)


def fp8(block=(32, 32), scales="weight_scale_inv", scale_dtype=torch.float32, others=None, **settings):
    """transformers' method. A `block` of None is one scale for the tensor."""

    def rounding(weight):
        codes, scale, exact = eight_bit(weight, block or (None, None), scale_dtype=scale_dtype)
        return codes, scale if block else scale.reshape(()), exact

    settings = {"quant_method": "fp8", "weight_block_size": block, **settings}
    return named(rounding, ("weight", scales), settings, **others or {})


def modelopt_nvfp4(**settings):
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, **settings}
    unit = torch.tensor(3e-4).item()
    rounding = functools.partial(fp4, group_size=16, scale_dtype=E4M3, unit=unit)
    return named(rounding, ("weight", "weight_scale"), settings, weight_scale_2=unit, input_scale=0.3)


def mxfp4():
    return named(fp4, ("weight", "weight_scale"), {"quant_method": "mxfp4"})


def compressed_rows(packing, **weights):
    group = {"targets": ["Linear"], "format": packing, "weights": weights, "input_activations": {"num_bits": 8}}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": {"group_0": group}}


def compressed_nvfp4():
    settings = compressed_rows("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16)
    rounding = functools.partial(fp4, group_size=16, scale_dtype=E4M3, unit=1 / 3000)
    others = {"weight_global_scale": [3000.0], "input_global_scale": [7.0]}
    return named(rounding, ("weight_packed", "weight_scale"), settings, **others)


def compressed_bytes(dtype=E4M3, strategy="channel", symmetric=True):
    block = {"channel": (1, None), "tensor": (None, None), "group": (1, 32), "block": (32, 64)}[strategy]
    kind, sizes = "float" if dtype is E4M3 else "int", {"group_size": 32 if strategy == "group" else None}
    sizes["block_structure"] = list(block) if strategy == "block" else None
    settings = compressed_rows(
        f"{kind}-quantized", num_bits=8, type=kind, strategy=strategy, symmetric=symmetric, **sizes
    )

    def rounding(weight):
        if symmetric:
            codes, scales, exact = eight_bit(weight, block, dtype, torch.float16)
            return codes, scales.flatten() if strategy == "tensor" else scales, exact
        rows = weight.reshape(1, -1) if strategy == "tensor" else weight
        codes, zeros, scales, _, exact = rounded(rows, 8, block[1] or -1, whole_zeros=len(rows) > 1)
        zeros, scales = (each.flatten() if strategy == "tensor" else each for each in (zeros.round() - 128, scales))
        exact = (codes.double() - 128 - zeros.double()) * scales.double() if strategy == "tensor" else exact
        return (codes - 128).to(dtype).view_as(weight), scales, zeros.to(dtype), exact.view_as(weight)

    return named(rounding, ("weight", "weight_scale", "weight_zero_point"), settings)


def mixture(usual, other, part, **settings):
    """The layers whose names hold `part` are the other writer's."""
    return Writer(
        {**usual.settings, **settings}, lambda name, weight: (other if part in name else usual).pack(name, weight)
    )


def quark(symmetric):
    def pack(name, weight):
        codes, zeros, scales, _, exact = rounded(weight, 4, 32, symmetric)
        words = (
            pack_stream(
                ((each.T - 8 * symmetric) % 16).unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4
            )
            for each in (codes, zeros)
        )
        return {**dict(zip(("qweight", "qzeros"), words)), "scales": scales.T}, exact

    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": not symmetric}
    return Writer({**settings, "pack_method": "reorder", "export": {"pack_method": "reorder"}}, pack)
