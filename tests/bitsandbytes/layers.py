"""bitsandbytes' layers, and the weights that its own dequantizer gives for them."""

from contextlib import contextmanager
from unittest import mock

import bitsandbytes as bnb
import pytest
import torch

from tests.conftest import GPUS

DEVICE = "cuda" if GPUS else "cpu"
K, N = 128, 64


def four_bits(dtype=torch.float16, bias=False, blocksize=64, inputs=K, **settings):
    if settings.get("quant_type") == "fp4" and not GPUS and bnb.__version__ < "0.47":
        pytest.skip("this bitsandbytes makes FP4 only on a GPU")
    layer = bnb.nn.Linear4bit(inputs, N, bias, **{"compute_dtype": dtype, "quant_type": "nf4", **settings})
    layer.weight.blocksize = blocksize
    return _quantized(layer, dtype)


def eight_bits(dtype=torch.float16, bias=False, inputs=K):
    return _quantized(bnb.nn.Linear8bitLt(inputs, N, bias, has_fp16_weights=False, threshold=6.0), dtype)


def _quantized(layer, dtype):
    layer.support_avx512bf16_for_cpu = False  # or its own forward would repack the weight for this CPU
    for parameter in layer.parameters():
        parameter.data = parameter.data.to(dtype)
    return layer.requires_grad_(False).to(DEVICE).eval()


def dense_weight(layer):
    if isinstance(layer, bnb.nn.Linear8bitLt):
        scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        return layer.weight.data.double() * scales[:, None] / 127
    codes = layer.weight.data.view(torch.uint8)
    return bnb.functional.dequantize_4bit(codes, layer.weight.quant_state).double()


def assert_product(out, layer, x):
    expected = torch.nn.functional.linear(x.double(), dense_weight(layer))
    assert out.dtype == x.dtype
    assert_near(out, expected if layer.bias is None else expected + layer.bias)


def assert_near(got, expected):
    limit = 0.01 if got.dtype is torch.bfloat16 else 0.002
    assert got.shape == expected.shape and (got - expected).norm() <= limit * expected.norm()


@contextmanager
def upstreams_products():
    """Yields a mock that has been called if bitsandbytes' own code multiplied."""
    seen = mock.Mock()
    with (
        mock.patch.object(bnb, "matmul_4bit", _telling(seen, bnb.matmul_4bit)),
        mock.patch.object(bnb, "matmul", _telling(seen, bnb.matmul)),
    ):
        yield seen


def _telling(seen, function):
    return lambda *args, **kwargs: seen() and function(*args, **kwargs)
