"""Random weights of the formats that are stored row by row, with float64 values from the formats' definitions."""

import statistics

import torch

from compat_patches.formats import (
    BnbInt8Layout,
    BnbLayout,
    Fp8Layout,
    Int8Layout,
    Mxfp4Layout,
    Nvfp4Layout,
    PackedWeight,
)


def minifloat(code, exponent_bits, mantissa_bits):
    sign, rest = divmod(code, 2 ** (exponent_bits + mantissa_bits))
    exponent, mantissa = divmod(rest, 2**mantissa_bits)
    significand = bool(exponent) + mantissa / 2**mantissa_bits
    return (-1) ** sign * significand * 2.0 ** (max(exponent, 1) - 2 ** (exponent_bits - 1) + 1)


def normal_float():
    """Evenly spaced quantiles on each side of 0, scaled to end at 1."""
    edge, quantile = 0.9677083, statistics.NormalDist().inv_cdf
    below, above = ([quantile(0.5 + (edge - 0.5) * i / count) for i in range(1, count + 1)] for count in (7, 8))
    return [value / above[-1] for value in (*(-each for each in reversed(below)), 0, *above)]


E4M3, E2M1 = [minifloat(code, 4, 3) for code in range(256)], [minifloat(code, 2, 1) for code in range(16)]
E8M0 = [2.0 ** (code - 127) for code in range(255)]
BNB_FP4 = [sign * size for sign in (1, -1) for size in (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)]


def cycled(values, *shape):
    """Every value, if there is room, and in a random order."""
    count, values = torch.Size(shape).numel(), torch.as_tensor(list(values))
    return values[torch.randperm(len(values))][torch.randperm(count) % len(values)].view(shape)


def looked_up(table, codes):
    return torch.tensor(table, dtype=torch.float64)[codes]


def eight_bit(kind, k, n, group_size=None, block_rows=1, scale_dtype=torch.float32):
    group_size = group_size or k
    codes = cycled((code for code in range(256) if kind is not Fp8Layout or code % 128 != 127), n, k)
    values = looked_up(E4M3, codes) if kind is Fp8Layout else (codes - (codes > 127) * 256).double()
    row, group = torch.arange(n) // (block_rows or n), torch.arange(k) // group_size
    shape, divisor = (int(row[-1]) + 1, int(group[-1]) + 1), 127 if kind is BnbInt8Layout else 1
    if scale_dtype is torch.uint8:
        scales = cycled(range(114, 118), *shape).byte()
        exact = looked_up(E8M0, scales.long())
    else:
        scales = ((torch.rand(shape) + 0.4) * 4e-4 * divisor).to(scale_dtype)
        exact = scales.double() / divisor
    tensors = {"codes": codes.byte().view(torch.float8_e4m3fn if kind is Fp8Layout else torch.int8), "scales": scales}
    return kind(8, k, n, group_size, block_rows), tensors, values * exact[row][:, group]


def mxfp4(k, n, scale_bytes=range(117, 123)):
    codes, scales = cycled(range(16), n, k), cycled(scale_bytes, n, k // 32)
    tensors = {"codes": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), "scales": scales.byte()}
    dense = looked_up(E2M1, codes) * looked_up(E8M0, scales).repeat_interleave(32, 1)
    return Mxfp4Layout(4, k, n, 32), tensors, dense


def nvfp4(k, n, divides=True):
    codes, scales, second = cycled(range(16), n, k), cycled(range(127), n, k // 16), (torch.rand(1) + 1) * 9000
    second = second if divides else (1 / second)[0]
    tensors = {
        "codes": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(),
        "scales": scales.byte().view(torch.float8_e4m3fn),
        "global_scale": second,
    }
    dense = looked_up(E2M1, codes) * looked_up(E4M3, scales).repeat_interleave(16, 1)
    return Nvfp4Layout(4, k, n, 16, int(divides)), tensors, dense * second.double() ** (-1 if divides else 1)


def bnb(k, n, block_size=64, is_nf4=True, is_nested=False, storage=torch.uint8):
    codes, blocks = cycled(range(16), n * k), -(-n * k // block_size)
    tensors = {"codes": (16 * codes[::2] + codes[1::2]).byte().view(storage)[:, None]}
    if is_nested:
        absmax, table = cycled(range(256), blocks), torch.rand(256) * 2 - 1
        second, offset = (torch.rand(-(-blocks // 256)) + 1) * 0.02, torch.rand(()) * 0.01 + 0.05
        tensors |= {"absmax": absmax.byte(), "nested_table": table, "nested_absmax": second, "nested_offset": offset}
        scales = table.double()[absmax] * second.double().repeat_interleave(256)[:blocks] + offset.double()
    else:
        scales = tensors["absmax"] = (torch.rand(blocks) + 0.4) * 0.05
    dense = looked_up(normal_float() if is_nf4 else BNB_FP4, codes) * scales.repeat_interleave(block_size)[: n * k]
    return BnbLayout(4, k, n, block_size, int(is_nf4), 256 * is_nested, storage.itemsize), tensors, dense.view(n, k)


KINDS = {
    "fp8-block": lambda k, n: eight_bit(Fp8Layout, k, n, 128, 128),
    "fp8-block-e8m0": lambda k, n: eight_bit(Fp8Layout, k, n, 128, 128, torch.uint8),
    "fp8-group-32": lambda k, n: eight_bit(Fp8Layout, k, n, 32, 1, torch.bfloat16),
    "fp8-channel": lambda k, n: eight_bit(Fp8Layout, k, n, scale_dtype=torch.bfloat16),
    "fp8-tensor": lambda k, n: eight_bit(Fp8Layout, k, n, block_rows=0),
    "int8": lambda k, n: eight_bit(Int8Layout, k, n, scale_dtype=torch.float16),
    "int8-group": lambda k, n: eight_bit(Int8Layout, k, n, 128, scale_dtype=torch.float16),
    "bnb-int8": lambda k, n: eight_bit(BnbInt8Layout, k, n),
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
    "nvfp4-multiplied": lambda k, n: nvfp4(k, n, divides=False),
    "nf4": bnb,
    "nf4-nested": lambda k, n: bnb(k, n, is_nested=True, storage=torch.bfloat16),
    "bnb-fp4-256": lambda k, n: bnb(k, n, 256, is_nf4=False, is_nested=True),
}


def random_rows(kind, k, n, device="cpu"):
    """The packed weight, and its [K, N] values. `kind` is a key of KINDS, or a function like those."""
    with torch.device(device):
        layout, tensors, dense = KINDS.get(kind, kind)(k, n)
    return PackedWeight(layout, tensors), dense.T
