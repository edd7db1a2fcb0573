"""What the report says of speed agrees with the back end that runs."""

import pytest
import torch

from compat_patches import kernels
from compat_patches.cli import machine
from compat_patches.engine.settings import active


@pytest.mark.parametrize(
    ("has_operator", "preference", "is_fast"), [(True, "auto", True), (False, "auto", False), (True, "torch", False)]
)
def test_the_cpu_is_called_fast_only_where_the_int4_operator_runs(has_operator, preference, is_fast, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(kernels.cpu, "has_operator", lambda: has_operator)
    monkeypatch.setattr(kernels.status, "gpu_info", lambda device: "there is no GPU")
    monkeypatch.setattr(active, "kernels", preference)
    assert any("faster than dense" in line for line in machine.speed([])) == is_fast
