"""The kernels that only a captured decoding step uses, against float64."""

import pytest
import torch

from compat_patches.kernels.device import gpu_info
from compat_patches.kernels.triton.attention import NO_WINDOW, KvBuffer, KvTable, Prologue, Scores, decode_attention
from compat_patches.kernels.triton.matmul.merged import MergedLinear
from compat_patches.kernels.triton.ops.activation import gated_activation
from compat_patches.kernels.triton.ops.lora import Adapter, add_adapters, can_add
from compat_patches.kernels.triton.ops.norm import RmsNorm
from compat_patches.kernels.triton.ops.top_k import top_k
from tests.conftest import GPUS
from tests.oracle import TOLERANCE, random_weight, relative_error

from .calls import packed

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
    "bf16": {"dtype": torch.bfloat16, "past": 200},
    "fp32": {"dtype": torch.float32},
}
if GPUS:
    ATTENTION["llama-3-long"] = {"kv_heads": 8, "dk": 128, "past": 20_000, "rotary": 128}
    ATTENTION["llama-3-batch"] = {"batch": 40, "kv_heads": 8, "dk": 128, "past": 700, "padding": 300}
    ATTENTION["gemma"] = {"kv_heads": 4, "group": 2, "dk": 256, "past": 3000, "rotary": 256, "norms": True}


def skip_unless_supported(dtype, device):
    if dtype is torch.bfloat16 and not gpu_info(torch.empty(0, device=device).device).converts_bfloat16:
        pytest.skip("this release of Triton has no bf16 on this card")


def exact_norm(x, norm):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * (norm.weight.double() + norm.offset)


def exact_prologue(heads, norm, rotary):
    heads = exact_norm(heads, norm) if norm else heads.double()
    if rotary:
        cos, sin = (each.double()[:, None] for each in rotary)
        low, high = heads[..., : cos.shape[-1]].chunk(2, -1)
        turned = torch.cat([low, high], -1) * cos + torch.cat([-high, low], -1) * sin
        heads = torch.cat([turned, heads[..., cos.shape[-1] :]], -1)
    return heads


@pytest.mark.parametrize("case", ATTENTION)
def test_attention_appends_the_token_and_attends_over_the_cache(case, device):
    case = {**USUAL, **ATTENTION[case]}
    batch, kv_heads, group, dk, past, window, dtype = (case[name] for name in USUAL)
    dv, first_kept, heads = case.get("dv", dk), case.get("first_kept", 0), kv_heads * group
    skip_unless_supported(dtype, device)

    def noise(*shape):
        return torch.randn(shape, device=device).to(dtype)

    q, k, v = noise(batch, heads, dk), noise(batch, kv_heads, dk), noise(batch, kv_heads, dv)
    kept = past - first_kept
    keys, values = noise(batch, kv_heads, kept + 9, dk), noise(batch, kv_heads, kept + 9, dv)
    keys[:, :, kept:] = values[:, :, kept:] = torch.nan  # the room is uninitialised
    unpadded = torch.ones(batch, past + 9, dtype=torch.bool, device=device)
    unpadded[-1, : case.get("padding", 0)] = False
    table = KvTable(3, q.device)
    table.point_at({1: KvBuffer(keys, values, first_kept, window)}, unpadded, past)
    scores = Scores(dk**-0.5, case.get("softcap", 0.0), noise(heads) if "sinks" in case else None)
    norms = tuple(RmsNorm(noise(dk) / 4, 1e-5, 1.0) for _ in "qk") if "norms" in case else None
    angles = torch.rand(batch, case.get("rotary", 0), device=device) * 6
    rotary = (angles.cos().to(dtype), angles.sin().to(dtype)) if "rotary" in case else None

    out = decode_attention(q, k, v, table, 1, scores, Prologue(norms, rotary))

    exact_q, exact_k = (exact_prologue(each, norms and norms[n], rotary) for n, each in enumerate((q, k)))
    assert relative_error(keys[:, :, kept], exact_k) < TOLERANCE[dtype]
    assert torch.equal(values[:, :, kept], v)
    assert keys[:, :, kept + 1 :].isnan().all() and values[:, :, kept + 1 :].isnan().all()
    all_keys, all_values = (each[:, :, : kept + 1].double().repeat_interleave(group, 1) for each in (keys, values))
    products = torch.einsum("bhd,bhtd->bht", exact_q, all_keys) * scores.scale
    products = scores.softcap * (products / scores.softcap).tanh() if scores.softcap else products
    positions = torch.arange(first_kept, past + 1, device=device)
    products = products.masked_fill(~(unpadded[:, None, positions] & (positions > past - window)), -torch.inf)
    if scores.sinks is not None:
        products = torch.cat([products, scores.sinks.double().expand(batch, heads)[..., None]], -1)
    exact = torch.einsum("bht,bhtd->bhd", products.softmax(-1)[..., : kept + 1], all_values)
    assert relative_error(out, exact) < 1.5 * TOLERANCE[dtype]
    assert torch.equal(out, decode_attention(q, k, v, table, 1, scores, Prologue(norms, rotary)))


@pytest.mark.parametrize(("width", "offset", "dtype"), [(4096, 0.0, torch.float16), (200, 1.0, torch.bfloat16)])
def test_the_norm_with_and_without_a_residual_sum(width, offset, dtype, device):
    skip_unless_supported(dtype, device)
    x, delta = (torch.randn(2, 3, 1, width, device=device) * 300).to(dtype)  # their squares overflow float16
    norm = RmsNorm(torch.randn(width, device=device).to(dtype), 1e-5, offset)
    total, normed = norm.of_sum(x, delta)
    assert relative_error(total, x.double() + delta.double()) < TOLERANCE[dtype]
    assert relative_error(normed, exact_norm(total, norm)) < TOLERANCE[dtype]
    assert relative_error(norm(x), exact_norm(x, norm)) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", ["silu", "gelu_tanh"])
def test_the_gated_activation(name, device):
    both = (torch.randn(3, 2 * 520, device=device) * 3).half()
    gate, up = both.double().chunk(2, -1)
    opened = torch.nn.functional.silu(gate) if name == "silu" else torch.nn.functional.gelu(gate, approximate="tanh")
    assert relative_error(gated_activation(name, 520, both.dtype, both.device)(both), opened * up) < 8e-4


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_layers_of_different_widths_share_a_launch(method, rows, device):
    weights = [random_weight(method, 256, width, 128, device=device) for width in (256, 64, 96)]
    biases = [torch.randn(weight.layout[3], device=device).half() for weight in weights]
    has_tensor_cores = gpu_info(biases[0].device).has_tensor_cores(torch.float16)
    x = torch.randn(rows if has_tensor_cores else min(rows, 6), 1, 256, device=device).half()
    exact = torch.cat([x.double() @ weight.dense + bias for weight, bias in zip(weights, biases)], -1)
    assert relative_error(MergedLinear(list(map(packed, weights, biases)))(x), exact) < 8e-4


@pytest.mark.parametrize(
    ("k", "rank", "columns", "dtype"),
    [
        (256, 16, [(0, 200), (200, 64), (264, 56)], torch.float32),
        (4104, 3, [(0, 64), (256, 64)], torch.float16),
        (64, 8, [(64, 256)], torch.float32),
    ],
)
def test_adapters_are_added_to_their_own_columns(k, rank, columns, dtype, device):
    x, base = torch.randn(2, 1, k, device=device).half(), torch.randn(2, 1, 320, device=device).half()
    exact, adapters = base.double(), []
    for first, width in columns:
        a, b = (
            (torch.randn(rank, k, device=device) / k**0.5).to(dtype),
            torch.randn(width, rank, device=device).to(dtype),
        )
        exact[..., first : first + width] += 0.7 * x.double() @ a.double().T @ b.double().T
        adapters.append(Adapter(a, b, 0.7, first))
    assert can_add(adapters, rows=2) and not can_add([*adapters[:1], adapters[0]._replace(scale=1)], rows=2)
    assert relative_error(add_adapters(x, base, adapters), exact) < 8e-4


@pytest.mark.parametrize(
    ("width", "k", "dtype"), [(128, 8, torch.float32), (60, 4, torch.float16), (2, 2, torch.float32)]
)
def test_top_k_is_a_stable_sort_with_nan_on_top(width, k, dtype, device):
    x = torch.randn(4, width, device=device).to(dtype)
    x[1], x[2], x[3, 1] = x[1].round() + 5, -x[2].abs(), -torch.nan
    x[2, 0] = -torch.inf
    values, indices = x.cpu().sort(descending=True, stable=True)
    got = [each.cpu() for each in top_k(x, k)]
    torch.testing.assert_close(got, [values[:, :k], indices[:, :k]], rtol=0, atol=0, equal_nan=True)
