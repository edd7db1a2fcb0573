"""The attention kernel, against float64."""

import math

import pytest
import torch

from compat_patches.kernels.triton.attention import Prologue, Rotation, Scores, Temperature, attend, launch
from compat_patches.kernels.triton.attention.table import NO_WINDOW, KVTable, LayerCache
from compat_patches.kernels.triton.ops.norm import RmsNorm
from tests.conftest import GPUS
from tests.oracle import TOLERANCE, relative_error

from .test_decoding import exact_norm, skip_unless_supported

USUAL = {"batch": 1, "kv_heads": 1, "group": 4, "dk": 32, "past": 70, "window": NO_WINDOW, "dtype": torch.float16}
LATENT = {"latent": True, "norms": True, "rotary": 16, "rotation": Rotation("twice", reads_interleaved=True)}
ATTENTION = {
    "one-split": {},
    "first-token": {"past": 0},
    "splits": {"past": 300},
    "padded": {"batch": 2, "past": 300, "padding": 200},  # a whole split is padding
    "many-sequences": {"batch": 9, "kv_heads": 4, "past": 300 if GPUS else 3},
    "window": {"past": 300, "window": 150},
    "window-that-dropped-tokens": {"past": 300, "window": 40, "first_kept": 250},
    "no-groups": {"kv_heads": 3, "group": 1},
    "odd-group-and-width": {"group": 7, "dk": 80, "past": 200},
    "two-blocks-of-heads": {"group": 20, "past": 200},
    "widest-heads": {"dk": 512, "past": 150, "rotary": 512, "norms": True},
    "narrower-values": {"dk": 48, "dv": 32},
    "cap-and-sinks": {"softcap": 2.0, "sinks": True, "past": 200},
    "rotary": {"batch": 2, "rotary": 32},
    "norms-and-partial-rotary": {"rotary": 16, "norms": True},
    "ragged": {"batch": 3, "past": 150, "ragged": True},
    "paged": {"batch": 2, "past": 150, "page": 16, "ragged": True, "padding": 3},
    "paged-window": {"past": 150, "page": 24, "window": 70},
    "several-tokens": {"batch": 2, "tokens": 3, "ragged": True, "rotary": 32, "norms": True, "window": 30},
    "several-tokens-paged": {"batch": 2, "tokens": 3, "page": 4, "past": 7, "ragged": True, "sinks": True},
    "gated": {"batch": 2, "past": 200, "gate": True, "rotary": 16, "norms": True},
    "normed-values": {"norms": True, "norms_values": True},
    "temperature": {"batch": 2, "temperature": True},
    "angles-by-pair": {"rotary": 32, "rotation": Rotation("pairs")},
    "interleaved": {"rotary": 16, "norms": True, "rotation": Rotation("twice", True, True)},
    "complex": {"rotary": 32, "rotation": Rotation("complex", True, True)},
    "latent": {"group": 20, "dk": 64, "dv": 16, "past": 200, **LATENT},
    "latent-several-tokens": {"batch": 2, "tokens": 3, "ragged": True, "dk": 64, "dv": 16, "page": 16, **LATENT},
    "bf16": {"dtype": torch.bfloat16, "past": 200},
    "fp32": {"dtype": torch.float32},
}
if GPUS:
    ATTENTION["llama-3-long"] = {"kv_heads": 8, "dk": 128, "past": 20_000, "rotary": 128}
    ATTENTION["llama-3-batch"] = {"batch": 40, "kv_heads": 8, "dk": 128, "past": 700, "padding": 300}
    ATTENTION["llama-3-verify"] = {"batch": 5, "kv_heads": 8, "dk": 128, "past": 3000, "tokens": 8, "page": 256}
    ATTENTION["deepseek"] = {**LATENT, "batch": 3, "group": 128, "dk": 512, "dv": 64, "rotary": 64, "past": 5000}
    ATTENTION["gemma"] = {"kv_heads": 4, "group": 2, "dk": 256, "past": 3000, "rotary": 256, "norms": True}


def exact_prologue(heads, norm, angles, rotation):
    """Each pair is a complex number, which its angle turns."""
    heads = exact_norm(heads, norm) if norm else heads.double()
    if angles is None:
        return heads
    n = 2 * angles.shape[-1]
    parts = (heads[..., :n:2], heads[..., 1:n:2]) if rotation.reads_interleaved else heads[..., :n].chunk(2, -1)
    turned = torch.view_as_real(torch.complex(*parts) * torch.exp(1j * angles.double()[:, None]))
    return torch.cat([(turned if rotation.writes_interleaved else turned.mT).flatten(-2), heads[..., n:]], -1)


def tables_of(angles, rotation, dtype):
    if rotation.tables == "complex":
        return (torch.stack([angles.cos(), angles.sin()], -1).flatten(1).to(dtype),) * 2
    angles = angles if rotation.tables == "pairs" else angles.repeat(1, 2)
    return angles.cos().to(dtype), angles.sin().to(dtype)


@pytest.mark.parametrize("case", ATTENTION)
def test_it_appends_the_tokens_and_attends_over_the_cache(case, device):
    case = {**USUAL, **ATTENTION[case]}
    batch, kv_heads, group, dk, past, window, dtype = (case[name] for name in USUAL)
    dv, first_kept, heads = case.get("dv", dk), case.get("first_kept", 0), kv_heads * group
    tokens, page, is_ragged = case.get("tokens", 1), case.get("page", 0), "ragged" in case
    lengths = [past // (1 + 2 * n * is_ragged) for n in range(batch)]
    counts = [max(tokens - n * is_ragged, 1) for n in range(batch)]
    skip_unless_supported(dtype, device)

    def noise(*shape):
        return torch.randn(shape, device=device).to(dtype)

    rows = (batch + is_ragged) * tokens  # the last sequence then only pads the batch
    q, k, v = noise(rows, heads, dk), noise(rows, kv_heads, dk), noise(rows, kv_heads, dv)
    size = page or past - first_kept + 9
    blocks = torch.randperm(batch * (each := -(-(past - first_kept + 9) // size)), device=device).view(batch, each)
    keys, values = (noise(batch * each, kv_heads, size, width) for width in (dk, dv))

    def of_sequence(tensor, n):
        return tensor[blocks[n]].transpose(0, 1).flatten(1, 2)

    for n, length in enumerate(lengths):  # the room is uninitialised
        room = torch.arange(length - first_kept, each * size, device=device)
        keys[blocks[n, room // size], :, room % size] = values[blocks[n, room // size], :, room % size] = torch.nan
    mask = torch.ones(batch, past + 9, dtype=torch.bool, device=device)
    mask[-1, : case.get("padding", 0)] = False
    cache = LayerCache(keys, values, window, first_kept)
    table = KVTable({1: cache.spec}, rows // tokens, page, q.device)
    table.point_at({1: cache}, blocks, mask if "padding" in case else None)
    table.set_lengths([length - count for length, count in zip(lengths, counts)], counts, blocks[:, 0].tolist())
    table.set_lengths(lengths, counts, blocks[:, 0].tolist())  # which counts on, on the GPU
    scores = Scores(dk**-0.5, case.get("softcap", 0.0), noise(heads) if "sinks" in case else None)
    norms = tuple(RmsNorm(noise(dk) / 4, 1e-5, 1.0) for _ in "qk") if "norms" in case else None
    angles = torch.rand(rows, case["rotary"] // 2, device=device) * 6 if "rotary" in case else None
    if "latent" in case and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("latent attention needs Ampere")
    rotation, is_latent, side = case.get("rotation", Rotation()), "latent" in case, noise(rows, 2 * heads, dv)[:, ::2]
    prologue = Prologue(
        norms and (None if is_latent else norms[0], norms[1]),
        None if angles is None else tables_of(angles, rotation, dtype),
        rotation,
        norms_values="norms_values" in case,
        temperature=Temperature(0.3, 100, torch.arange(rows, device=device) * 350) if "temperature" in case else None,
        gate=side if "gate" in case else None,
        rope_query=side if is_latent else None,
    )

    out = attend(q, k, v, table, 1, scores, prologue)

    exact_q, exact_k = (
        exact_prologue(each, norm, None if is_latent else angles, rotation)
        for each, norm in zip((q, k), prologue.norms or (None, None))
    )
    value_norm = RmsNorm(torch.zeros(dv, device=device), 1e-5, 1.0) if prologue.norms_values else None
    exact_v = exact_prologue(v, value_norm, angles if is_latent else None, rotation)
    if is_latent:
        exact_q = torch.cat([exact_q, exact_prologue(side, None, angles, rotation)], -1)
    if prologue.temperature:
        exact_q[1] *= 1 + 0.3 * math.log(4)
    for n, (length, count) in enumerate(zip(lengths, counts)):
        own_keys, own_values, end = of_sequence(keys, n), of_sequence(values, n), length + count - first_kept
        new = slice(n * tokens, n * tokens + count)
        assert relative_error(own_keys[:, end - count : end], exact_k[new].transpose(0, 1)) < TOLERANCE[dtype]
        allowed = TOLERANCE[dtype] if is_latent or value_norm else 0
        assert relative_error(own_values[:, end - count : end], exact_v[new].transpose(0, 1)) <= allowed
        assert own_keys[:, end:].isnan().all() and own_values[:, end:].isnan().all()
        own_keys, own_values = (each[:, :end].double().repeat_interleave(group, 0) for each in (own_keys, own_values))
        if is_latent:
            own_keys, own_values = torch.cat([own_keys, own_values], -1), own_keys
        products = torch.einsum("qhd,htd->qht", exact_q[new], own_keys) * scores.scale
        products = scores.softcap * (products / scores.softcap).tanh() if scores.softcap else products
        positions = torch.arange(first_kept, length + count, device=device)
        age = positions[-count:, None] - positions
        products = products.masked_fill(~(mask[n, positions] & (age >= 0) & (age < window))[:, None], -torch.inf)
        if scores.sinks is not None:
            products = torch.cat([products, scores.sinks.double().expand(count, heads)[..., None]], -1)
        exact = torch.einsum("qht,htd->qhd", products.softmax(-1)[..., :end], own_values)
        exact = exact * side[new].double().sigmoid() if "gate" in case else exact
        assert relative_error(out[new].flatten(1), exact.flatten(1)) < 1.5 * TOLERANCE[dtype]
    assert out.isfinite().all() and torch.equal(out, attend(q, k, v, table, 1, scores, prologue))


@pytest.mark.parametrize("odd_one", ["v", "values", "v and values"])
def test_another_dtype_than_it_assumes_is_never_launched(odd_one, device, monkeypatch):
    """Under autocast, rotated keys can be float32 while the values are not."""

    def zeros(name, *shape):
        return torch.zeros(shape, dtype=torch.float16 if name in odd_one.split() else torch.float32, device=device)

    monkeypatch.setattr(launch, "kernel_variant", pytest.fail)
    cache = LayerCache(zeros("keys", 1, 1, 4, 16), zeros("values", 1, 1, 4, 16))
    table = KVTable({0: cache.spec}, 1, 0, cache.keys.device)
    with pytest.raises(ValueError, match=r"torch\.float16"):
        attend(*(zeros(name, 1, 1, 16) for name in "qkv"), table, 0, Scores(1.0), Prologue())
