"""Random packed weights with their exact float64 values. Shares no code with the product or with upstream."""

from typing import NamedTuple, Optional

import torch

TOLERANCE = {torch.float16: 8e-4, torch.bfloat16: 8e-3, torch.float32: 2e-6}


class Weight(NamedTuple):
    layout: tuple  # format, bits, inputs, outputs, group size, zero offset
    qweight: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    g_idx: Optional[torch.Tensor]
    dense: torch.Tensor  # [inputs, outputs], float64


def pack_stream(values, bits):
    """Each row as a stream of fields, lowest bit first, cut into int32."""
    run = 32 if bits == 3 else 32 // bits
    length = -(-values.shape[1] * bits // 32)
    values = torch.nn.functional.pad(values, (0, -values.shape[1] % run)).reshape(len(values), -1, run)
    words = torch.zeros(*values.shape[:2], run * bits // 32 + 1, dtype=torch.int64, device=values.device)
    for i in range(run):
        word, shift = divmod(i * bits, 32)
        field = values[..., i].long() << shift
        words[..., word] |= field & 0xFFFFFFFF
        words[..., word + 1] |= field >> 32
    return words[..., :-1].int().flatten(1)[:, :length].contiguous()


def random_weight(
    format, k, n, group_size, bits=4, *, dtype=torch.float16, device="cpu", act_order=False, v2=False, symmetric=False
):
    """Draws from torch's global generator."""
    with torch.device(device):
        codes = torch.randint(0, 2**bits, (k, n), dtype=torch.int32)
        groups = n // group_size if format == "hqq" else -(-k // group_size)
        shape = (groups, k if format == "hqq" else n)
        scales = ((torch.rand(shape) + 0.4) * 0.08 / 2**bits).to(dtype)
        layout = (format, bits, k, n, group_size, int(format == "gptq" and not v2))

        if format == "hqq":
            zeros, group = (torch.rand(shape) * 2**bits).to(dtype), torch.arange(n) % groups
            dense = (codes - zeros.double()[group].T) * scales.double()[group].T
            per_word = 10 if bits == 3 else 8 // bits
            fields = torch.nn.functional.pad(codes, (0, -n % per_word)).reshape(k, -1, per_word)
            words = (fields << bits * torch.arange(per_word - 1, -1, -1)).sum(-1).T.contiguous()
            return Weight(layout, words.to(torch.int32 if bits == 3 else torch.uint8), scales, zeros, None, dense)

        zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(0, 2**bits, shape)
        if format == "float-zeros":
            zeros = (torch.rand(shape) * 2**bits).to(dtype)
        group = torch.arange(k) // group_size
        if act_order:
            group = group[torch.randperm(k)]
        dense = (codes - zeros.double()[group]) * scales.double()[group]
    if format == "float-zeros":
        return Weight(layout, pack_stream(codes.T, bits).T.contiguous(), scales, zeros, None, dense)
    if format == "awq":
        qweight, qzeros = (
            pack_stream(t.reshape(len(t), -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4) for t in (codes, zeros)
        )
        return Weight(layout, qweight, scales, qzeros, None, dense)
    qzeros = pack_stream((zeros - layout[-1]) % 2**bits, bits)
    return Weight(layout, pack_stream(codes.T, bits).T.contiguous(), scales, qzeros, group.int(), dense)


def load_into(layer, weight):
    """Gives one of AutoAWQ's or auto-gptq's layers these tensors."""
    layer.qweight, layer.scales, layer.qzeros = weight.qweight, weight.scales, weight.zeros
    if weight.g_idx is not None:
        layer.g_idx = weight.g_idx
    return layer


def relative_error(got, want):
    """The error of the worst row or the worst element. One norm over a large result would hide a wrong element.

    A row is measured against its own size. An element may be off by its own rounding, and by the noise of its sum,
    whose largest among millions is several times the usual. So it is measured against itself plus four typical ones.
    """
    assert got.shape == want.shape
    want = torch.atleast_1d(want.detach().double())
    error = (got.detach().to(want) - want).abs()
    if want.shape[-1] < 16:  # so few may all be small by chance
        want, error = want.flatten(), error.flatten()
    typical, noise = (each.square().mean(-1, keepdim=True).sqrt() for each in (want, error))
    ratios = torch.maximum(noise / typical, error / (want.abs() + 4 * typical))
    return ratios.masked_fill(noise == 0, 0).max().item()


def assert_product(got, x, weight, bias=None):
    """`got` must be x @ weight + bias, in the dtype and on the device of x."""
    want = x.detach().double() @ weight.dense.to(x.device) + (0 if bias is None else bias.detach().double())
    assert (got.dtype, got.device) == (x.dtype, x.device)
    assert relative_error(got, want) < TOLERANCE[x.dtype]
