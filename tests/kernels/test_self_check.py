"""Every kernel proves itself on first use. Without a GPU, the interpreter runs the same checks."""

import pytest
import torch

from compat_patches.kernels.device import GpuInfo
from compat_patches.kernels.triton import catalogue
from compat_patches.kernels.triton.runtime.launcher import device_for


@pytest.fixture
def here(device, fresh_kernels, monkeypatch):
    monkeypatch.setattr(GpuInfo, "needs_self_check", True)
    return device_for(torch.empty(0, device=device).device)


def test_every_example_passes(here):
    variants = catalogue.examples(here.gpu)
    here.build(variants)
    assert {str(variant): fault for variant, fault in zip(variants, here.check(variants)) if fault} == {}
