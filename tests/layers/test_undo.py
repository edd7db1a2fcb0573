"""A choice of kernels lasts no longer than the patches."""

import importlib

import torch

import compat_patches
from compat_patches.kernels.triton.runtime import launcher
from compat_patches.layers.linear import QuantizedLinear
from tests.kernels.calls import packed
from tests.oracle import assert_product, random_weight


def test_triton_runs_again_after_undo(patches, device, monkeypatch):
    importlib.import_module("transformers.modeling_utils")  # whose patch is one that reads the variable
    launches, launch = [], launcher.CompiledKernel.launch
    monkeypatch.setattr(launcher.CompiledKernel, "launch", lambda *args: launches.append(1) or launch(*args))
    weight, x = random_weight("gptq", 128, 128, 64, device=device), torch.randn(1, 128, device=device).half()
    layer = QuantizedLinear(packed(weight))
    patches(COMPAT_PATCHES_KERNELS="torch")
    assert_product(layer(x), x, weight)
    assert not launches
    compat_patches.undo()
    assert_product(layer(x), x, weight)
    assert launches
