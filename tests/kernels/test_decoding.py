"""The kernels that only a captured decoding step uses, against float64."""

import pytest
import torch

from compat_patches.kernels.device import gpu_info
from compat_patches.kernels.triton.matmul.merged import MergedLinear
from compat_patches.kernels.triton.ops.activation import gated_activation
from compat_patches.kernels.triton.ops.lora import Adapter, add_adapters, can_add
from compat_patches.kernels.triton.ops.norm import RmsNorm
from compat_patches.kernels.triton.ops.top_k import top_k
from tests.oracle import TOLERANCE, random_weight, relative_error

from .calls import packed


def skip_unless_supported(dtype, device):
    if dtype is torch.bfloat16 and not gpu_info(torch.empty(0, device=device).device).converts_bfloat16:
        pytest.skip("this release of Triton has no bf16 on this card")


def exact_norm(x, norm):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * (norm.weight.double() + norm.offset)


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
def test_layers_of_different_widths_share_a_launch(method, rows, device, monkeypatch):
    monkeypatch.setattr("compat_patches.kernels.triton.matmul.merged.MOST_PIPELINED_ROWS", 5 if method == "awq" else 9)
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
        scale = torch.tensor([0.7 + first / 256], device=device)
        exact[..., first : first + width] += scale * x.double() @ a.double().T @ b.double().T
        adapters.append(Adapter(a, b, scale, first))
    assert can_add(adapters, rows=2) and not can_add([*adapters[:1], adapters[0]._replace(a=a[:1])], rows=2)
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
