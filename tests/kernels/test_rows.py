"""The kernels of the formats that are stored row by row, against the oracle."""

import functools

import pytest
import torch

from compat_patches.formats import FORMATS, Fp8Layout, Nvfp4Layout
from compat_patches.kernels import WeightSpec, choose_kernel
from compat_patches.kernels.device import gpu_info
from compat_patches.kernels.triton import formats, moe_kernel
from compat_patches.kernels.triton.formats.rows import RowTiling
from compat_patches.kernels.triton.formats.tiling import Tiling
from compat_patches.kernels.triton.matmul.merged import MergedLinear
from compat_patches.kernels.triton.matmul.weight_table import NotGroupable, weight_table
from compat_patches.kernels.triton.ops.activation import Activation
from tests.conftest import GPUS
from tests.oracle import TOLERANCE, relative_error
from tests.row_oracle import KINDS, mxfp4, random_rows

HALVES = [torch.float16, torch.bfloat16]


def kernel_for(weight, dtype):
    kernel, declined = choose_kernel(WeightSpec.of(weight), dtype, "triton")
    assert not declined
    return kernel


def assert_each_weight(got, dense, roundings):
    """Each is judged by itself, so a wrong code or scale cannot hide in a sum."""
    limits = torch.finfo(got.dtype)
    allowed = roundings * 0.501 * limits.eps * dense.abs().clamp(min=limits.tiny)
    assert ((got.double() - dense).abs() <= allowed).all()


def cases():
    """The interpreter takes each format in one dtype."""
    for number, kind in enumerate(KINDS):
        yield from ((kind, dtype) for dtype in (HALVES if GPUS else [HALVES[number % 2]]))


@pytest.mark.parametrize(("kind", "dtype"), list(cases()), ids=str)
def test_every_code_and_scale_has_its_value_in_every_kernel(kind, dtype, device):
    """Rows of the identity pick single weights out of a product."""
    k, n = (256, 160) if device == "cuda" else (128, 16)
    (weight, dense), eye = random_rows(kind, k, n, device), torch.eye(k, device=device, dtype=dtype)
    kernel = kernel_for(weight, dtype)
    assert_each_weight(kernel.dequantize(weight), dense, 2 if device == "cuda" else 3)  # the interpreter truncates
    for rows in (1, 8, 16, 32, 64, 256) if device == "cuda" else (32,):
        assert_each_weight(torch.cat([kernel.matmul(x, weight) for x in eye.split(rows)]), dense, 4)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_scale_of_mxfp4_that_the_dtype_holds(dtype, device):
    scale_bytes = range(127 - 23, 127 + 14) if dtype is torch.float16 else range(2, 253)
    weight, dense = random_rows(functools.partial(mxfp4, scale_bytes=scale_bytes), 32 * 8, 32, device)
    kernel, eye = kernel_for(weight, dtype), torch.eye(256, device=device, dtype=dtype)
    for rows in (8, 64) if device == "cuda" else (32,):
        inputs = eye.split(rows)[: None if device == "cuda" else 1]
        got = torch.cat([kernel.matmul(x, weight) for x in inputs])
        assert torch.equal(got.double(), dense[: len(got)])
    if device == "cuda":
        assert torch.equal(kernel.dequantize(weight).double(), dense)


@pytest.mark.parametrize("kind", ["fp8-block", "int8", "mxfp4", "nvfp4", "nf4-nested", "bnb-fp4-256"])
def test_sizes_that_no_tile_divides(kind, device):
    sizes = [(1120, 200), (2880, 1056), (14336, 96)] if device == "cuda" else [(1120, 20)]
    for (k, n), dtype in zip(sizes, HALVES * 2):
        weight, dense = random_rows(kind, k, n, device)
        weight = weight._replace(bias=torch.randn(n, device=device).to(dtype))
        for rows in (1, 5, 13, 27, 50, 130, 700) if device == "cuda" else (1, 3):
            x = torch.randn(rows, k, device=device).to(dtype)
            got = kernel_for(weight, dtype).matmul(x, weight)
            assert relative_error(got, x.double() @ dense + weight.bias) < 1.5 * TOLERANCE[dtype]


@pytest.mark.parametrize(("kind", "k"), [("fp8-channel", 48), ("nvfp4", 48), ("int8", 40), ("nf4", 48)])
def test_inputs_that_are_no_multiple_of_32(kind, k, device):
    (weight, dense), x = random_rows(kind, k, 16, device), torch.randn(2, k, device=device).half()
    kernel, declined = choose_kernel(WeightSpec.of(weight), x.dtype, "triton")
    assert bool(declined) == (kind in ("int8", "nf4"))
    assert relative_error(kernel.matmul(x, weight), x.double() @ dense) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("kind", ["fp8-block", "nvfp4", "nf4-nested"])
def test_the_loop_without_tensor_cores(kind, device, fresh_kernels, monkeypatch):
    monkeypatch.setattr(RowTiling, "usable_tiles", lambda tiling, *_: tiling.gemv_tiles())
    (weight, dense), x = random_rows(kind, 1120, 12, device), torch.randn(1, 1120, device=device).bfloat16()
    assert relative_error(kernel_for(weight, x.dtype).matmul(x, weight), x.double() @ dense) < TOLERANCE[x.dtype]


def test_a_float32_input_is_not_rounded(device):
    (weight, dense), x = random_rows("nvfp4", 128, 32, device), torch.randn(3, 128, device=device)
    assert relative_error(kernel_for(weight, x.dtype).matmul(x, weight), x.double() @ dense) < TOLERANCE[x.dtype]
    table = random_rows("nf4", 128, 32, device)[0]
    assert "would round" in choose_kernel(WeightSpec.of(table), x.dtype, "triton").declined


@pytest.mark.parametrize("kind", ["fp8-tensor", "fp8-block", "nvfp4", "nf4-nested"])
def test_merged_layers(kind, device):
    widths = (1056, 256, 256) if device == "cuda" else (32, 16)
    weights, dense = zip(*(random_rows(kind, 256, n, device) for n in widths))
    for rows in (1, 12, 40) if device == "cuda" else (3,):
        x = torch.randn(rows, 256, device=device).half()
        if (out := MergedLinear(weights)(x)) is not None or rows < 40:
            assert relative_error(out, x.double() @ torch.cat(dense, 1)) < 1.5 * TOLERANCE[x.dtype]


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "fp8-block", "nf4-nested"])
def test_experts_with_biases_and_gpt_oss_s_gate(kind, device):
    def experts(k, n):
        weights, dense = zip(*(random_rows(kind, k, n, device) for _ in range(3)))
        biases = [torch.randn(n, device=device).half() for _ in weights]
        weights = [weight._replace(bias=bias) for weight, bias in zip(weights, biases)]
        return weight_table([weights]), torch.stack(dense), torch.stack(biases), weights

    size = 320 if device == "cuda" else 32
    (gate_up, w1, b1, _alive), (down, w2, b2, _alive_too) = experts(size, 2 * size), experts(size, size)
    kernel = moe_kernel((gate_up.parts,), (down.parts,), 3, torch.float16)
    activation = Activation("silu", is_interleaved=True, alpha=1.702, limit=1.0, up_offset=1.0)
    for tokens in (1, 9, 200) if device == "cuda" else (1,):
        x = torch.randn(tokens, size, device=device).half() * 4
        shares, chosen = torch.randn(tokens, 3, device=device).softmax(-1).topk(2)
        both = torch.einsum("tk,trkn->trn", x.double(), w1[chosen]) + b1[chosen]
        gate, up = both[..., ::2].clamp(max=1), both[..., 1::2].clamp(-1, 1)
        assert (gate == 1).any() and (up == -1).any()
        results = torch.einsum("trk,trkn->trn", (up + 1) * gate * (1.702 * gate).sigmoid(), w2[chosen]) + b2[chosen]
        got = kernel.run([gate_up], [down], activation, x, chosen, shares)
        assert relative_error(got, (results * shares[..., None]).sum(1)) < 3 * TOLERANCE[x.dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp8-block", "int8", "nvfp4", "mxfp4", "nf4-nested"])
def test_the_pipelined_kernels_pass_their_checks(kind):
    if not gpu_info(torch.device("cuda", 0)).has_pipelined_kernel:
        pytest.skip("this GPU or release of Triton does not get them")
    plan = kernel_for(random_rows(kind, 2880, 1056, "cuda")[0], torch.bfloat16)._plan
    assert plan.pipelined_tiles and all(plan.variants[tile].is_loaded for tile in plan.pipelined_tiles)


def test_a_format_without_an_entry_runs_on_plain_torch(fresh_kernels, monkeypatch, device):
    monkeypatch.delitem(formats.TILINGS, Nvfp4Layout)
    weight = random_rows("nvfp4", 128, 128, device)[0]
    assert "do not read the format nvfp4" in choose_kernel(WeightSpec.of(weight), torch.float16, "triton").declined
    with pytest.raises(NotGroupable, match="cannot read"):
        MergedLinear([weight, weight])


def test_every_format_has_an_entry_and_an_entry_needs_its_decoding():
    class Undecoded(Tiling):
        examples = formats.TILINGS[Fp8Layout].examples

    assert all((layout.reorders or layout) in formats.TILINGS for layout in FORMATS.values())
    with pytest.raises(TypeError, match="unpack"):
        Undecoded(Fp8Layout(8, 128, 128, 128, 128), False)
