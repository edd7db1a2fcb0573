"""Rounds a weight and stores it as each tool does. Shares no code with the product or with the tools."""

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
