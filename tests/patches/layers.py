"""Upstream's own layer classes, holding the oracle's weights."""

import importlib
import os
import sys

import pytest
import torch

from tests.oracle import load_into, random_weight

from .libraries import upstream


def awq_layer(k, n, group_size=128, bias=False, **options):
    weight = random_weight("awq", k, n, group_size, **options)
    layer = upstream("awq.modules.linear.gemm").WQLinear_GEMM(4, group_size, k, n, bias, weight.qweight.device)
    return _filled(layer, weight)


def gptq_layer(k, n, group_size=128, bias=False, back_end="cuda", bits=4, **options):
    weight = random_weight("gptq", k, n, k if group_size == -1 else group_size, bits, **options)
    layer = upstream(f"auto_gptq.nn_modules.qlinear.qlinear_{back_end}").QuantLinear(bits, group_size, k, n, bias)
    return _filled(layer, weight)


def _filled(layer, weight):
    if layer.bias is not None:
        layer.bias = torch.randn(weight.layout[3]).to(weight.scales) * 0.1
    return load_into(layer, weight).eval(), weight


def mixtral_offloading(module):
    """From the checkout that MIXTRAL_OFFLOADING names. It is no package, so it cannot be installed."""
    checkout = os.environ.get("MIXTRAL_OFFLOADING") or pytest.skip("MIXTRAL_OFFLOADING names no checkout")
    if checkout not in sys.path:
        sys.path.append(checkout)
    return importlib.import_module(f"src.{module}")
