"""What the report says of speed agrees with the back end that runs."""

import importlib

import pytest
import torch

from compat_patches import kernels
from compat_patches.cli import machine
from compat_patches.engine.registry import registry
from compat_patches.engine.settings import active


@pytest.mark.parametrize(
    ("has_operator", "preference", "is_fast"), [(True, "auto", True), (False, "auto", False), (True, "torch", False)]
)
def test_the_cpu_is_called_fast_only_where_the_int4_operator_runs(has_operator, preference, is_fast, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(kernels.cpu, "has_operator", lambda: has_operator)
    monkeypatch.setattr(kernels.status, "gpu_info", lambda device: "there is no GPU")
    monkeypatch.setattr(active, "kernels", preference)
    assert any(line.startswith("fast") for line in machine.speed([])) == is_fast


@pytest.mark.parametrize(
    ("has_gpu", "cuda", "smi", "advice"),
    [
        (True, "12.8", "nvidia-smi", "because Triton is not installed. They need Triton 3.0"),
        (False, None, "nvidia-smi", "Install a CUDA build"),
        (False, None, None, ""),
    ],
)
def test_a_gpu_that_our_kernels_do_not_use_is_a_problem(has_gpu, cuda, smi, advice, monkeypatch):
    monkeypatch.setattr(kernels.status, "gpu_info", lambda device: "Triton is not installed")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(machine.shutil, "which", lambda name: smi)
    problem = machine.idle_gpu(has_gpu)
    assert advice in problem if advice else problem is None


@pytest.mark.parametrize(("preference", "layers"), [("auto", machine.US), ("upstream", "gptqmodel")])
def test_gptqmodel_gets_a_format_only_when_it_is_asked_for(preference, layers, patches, monkeypatch):
    importlib.import_module("transformers.modeling_utils")
    upstream = importlib.import_module("compat_patches.patches.transformers.loading.upstream")
    monkeypatch.setattr(upstream, "find_spec", lambda name: True)
    monkeypatch.setattr(active, "kernels", preference)
    rows = [row for row in machine.kernels(registry.status(), ()) if row["patch"] == machine.LOADER]
    assert {row["format"]: row["layers"] for row in rows}["GPTQ"] == layers
