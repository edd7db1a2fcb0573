"""The attention kernel, against float64."""

import pytest
import torch

from compat_patches.kernels.triton.attention import Prologue, Scores, attend, launch
from compat_patches.kernels.triton.attention.table import NO_WINDOW, KVTable, LayerCache
from compat_patches.kernels.triton.ops.norm import RmsNorm
from tests.conftest import GPUS
from tests.oracle import TOLERANCE, relative_error

from .test_decoding import exact_norm, skip_unless_supported

USUAL = {"batch": 1, "kv_heads": 1, "group": 4, "dk": 32, "past": 70, "window": NO_WINDOW, "dtype": torch.float16}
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
    "bf16": {"dtype": torch.bfloat16, "past": 200},
    "fp32": {"dtype": torch.float32},
}
if GPUS:
    ATTENTION["llama-3-long"] = {"kv_heads": 8, "dk": 128, "past": 20_000, "rotary": 128}
    ATTENTION["llama-3-batch"] = {"batch": 40, "kv_heads": 8, "dk": 128, "past": 700, "padding": 300}
    ATTENTION["llama-3-verify"] = {"batch": 5, "kv_heads": 8, "dk": 128, "past": 3000, "tokens": 8, "page": 256}
    ATTENTION["gemma"] = {"kv_heads": 4, "group": 2, "dk": 256, "past": 3000, "rotary": 256, "norms": True}


def exact_prologue(heads, norm, rotary):
    heads = exact_norm(heads, norm) if norm else heads.double()
    if rotary:
        cos, sin = (each.double()[:, None] for each in rotary)
        low, high = heads[..., : cos.shape[-1]].chunk(2, -1)
        turned = torch.cat([low, high], -1) * cos + torch.cat([-high, low], -1) * sin
        heads = torch.cat([turned, heads[..., cos.shape[-1] :]], -1)
    return heads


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
    angles = torch.rand(rows, case.get("rotary", 0), device=device) * 6
    rotary = (angles.cos().to(dtype), angles.sin().to(dtype)) if "rotary" in case else None

    out = attend(q, k, v, table, 1, scores, Prologue(norms, rotary))

    exact_q, exact_k = (exact_prologue(each, norms and norms[n], rotary) for n, each in enumerate((q, k)))
    for n, (length, count) in enumerate(zip(lengths, counts)):
        own_keys, own_values, end = of_sequence(keys, n), of_sequence(values, n), length + count - first_kept
        new = slice(n * tokens, n * tokens + count)
        assert relative_error(own_keys[:, end - count : end], exact_k[new].transpose(0, 1)) < TOLERANCE[dtype]
        assert torch.equal(own_values[:, end - count : end], v[new].transpose(0, 1))
        assert own_keys[:, end:].isnan().all() and own_values[:, end:].isnan().all()
        own_keys, own_values = (each[:, :end].double().repeat_interleave(group, 0) for each in (own_keys, own_values))
        products = torch.einsum("qhd,htd->qht", exact_q[new], own_keys) * scores.scale
        products = scores.softcap * (products / scores.softcap).tanh() if scores.softcap else products
        positions = torch.arange(first_kept, length + count, device=device)
        age = positions[-count:, None] - positions
        products = products.masked_fill(~(mask[n, positions] & (age >= 0) & (age < window))[:, None], -torch.inf)
        if scores.sinks is not None:
            products = torch.cat([products, scores.sinks.double().expand(count, heads)[..., None]], -1)
        exact = torch.einsum("qht,htd->qhd", products.softmax(-1)[..., :end], own_values)
        assert relative_error(out[new].flatten(1), exact.flatten(1)) < 1.5 * TOLERANCE[dtype]
    assert out.isfinite().all() and torch.equal(out, attend(q, k, v, table, 1, scores, Prologue(norms, rotary)))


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
