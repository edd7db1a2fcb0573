"""Where Triton cannot build or load a kernel, a model warns once and runs on the next best thing."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import compat_patches
from compat_patches.formats import PackedWeight
from compat_patches.kernels import describe_back_end
from compat_patches.kernels.device import GpuInfo
from compat_patches.kernels.triton.matmul.product import Product
from compat_patches.kernels.triton.runtime.compiled import CompiledKernel
from compat_patches.kernels.triton.runtime.launcher import Device
from tests.generation.runs import generate, load
from tests.loading.checkpoints import DEVICE, make
from tests.oracle import assert_product, random_weight
from tests.processes import ROOT

from .calls import linear

NO_COMPILER = "Failed to find C compiler. Please specify via CC environment variable."
UNKNOWN_GPU = "ptxas fatal   : Value 'sm_121a' is not defined for option 'gpu-name'"
FAILURES = {
    "no-c-compiler": ("__init__", RuntimeError(NO_COMPILER), NO_COMPILER),
    "no-python-headers": ("__init__", subprocess.CalledProcessError(1, ["gcc", "main.c"]), "gcc failed"),
    "compiler-fault": ("build", RuntimeError("PassManager::run failed"), "PassManager::run failed"),
    "unknown-gpu": ("build", RuntimeError(f"Internal Triton PTX codegen error\n{UNKNOWN_GPU}\nRepro"), UNKNOWN_GPU),
}


@pytest.fixture
def failing(monkeypatch, fresh_kernels):
    def fail_in(method, error):
        def fail(*_):
            raise error

        monkeypatch.setattr(CompiledKernel if method == "build" else Device, method, fail)

    return fail_in


@pytest.mark.slow
@pytest.mark.parametrize("case", FAILURES)
def test_a_model_warns_once_and_gives_plain_torchs_logits(case, failing, patches, tmp_path):
    method, error, cause = FAILURES[case]
    patches(COMPAT_PATCHES_KERNELS="torch")
    model = load(tmp_path, "mixtral")
    expected = generate(model, steps=3)
    patches(COMPAT_PATCHES_KERNELS="triton")
    failing(method, error)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = generate(model, steps=3)
    (warning,) = [str(each.message) for each in caught if "compat_patches" in str(each.message)]
    assert cause in warning and torch.equal(torch.stack(out.logits), torch.stack(expected.logits))
    assert cause in next(each.reason for each in compat_patches.status() if each.id == "transformers.grouped-experts")


def test_where_only_gluon_fails_the_plain_kernels_take_its_rows(failing, patches, monkeypatch):
    def fail(*_):
        raise ImportError("cannot import name 'mma_v2'")

    patches(COMPAT_PATCHES_KERNELS="triton")
    monkeypatch.setattr(GpuInfo, "has_pipelined_kernel", True)
    monkeypatch.setattr(Product, "_pipelined_variant", fail)
    monkeypatch.delattr(PackedWeight, "dequantize")  # which plain torch would need
    with pytest.warns(RuntimeWarning, match="pipelined kernels.*mma_v2") as caught:
        for format in ("awq", "gptq"):
            weight, x = random_weight(format, 256, 128, 128, device=DEVICE), torch.randn(24, 256, device=DEVICE).half()
            assert_product(linear(x, weight), x, weight)
    assert sum("compat_patches" in str(each.message) for each in caught) == 1
    assert describe_back_end("triton").startswith("our Triton kernels run, but")


def test_strict_raises_the_failure(failing, patches, tmp_path):
    patches(COMPAT_PATCHES_STRICT="1", COMPAT_PATCHES_KERNELS="triton")
    failing("build", RuntimeError("PassManager::run failed"))
    with pytest.raises(RuntimeError, match="PassManager"):
        generate(load(tmp_path), steps=1)


@pytest.mark.gpu
@pytest.mark.parametrize("broken", ["CC", "TRITON_PTXAS_PATH"])
def test_a_process_whose_tools_really_fail(broken, tmp_path):
    make(tmp_path / "model", "awq", "llama")
    tool = tmp_path / "tool"  # which passes for ptxas until it is given work
    tool.write_text('#!/bin/sh\n[ "$1" = --version ] && echo "Cuda compilation tools, release 12.4, V12.4.99"\n')
    tool.chmod(0o755)
    script = f"""
import compat_patches, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path / "model")!r}, device_map={DEVICE!r})
prompt = torch.ones(1, 3, device=model.device).long()
print("tokens", model.generate(prompt, min_new_tokens=4, max_new_tokens=4).numel())
"""
    variables = {**os.environ, broken: str(tool), "TRITON_CACHE_DIR": str(tmp_path), "COMPAT_PATCHES_KERNELS": "triton"}
    run = subprocess.run([sys.executable, "-c", script], env=variables, cwd=ROOT, capture_output=True, text=True)
    assert "tokens 7" in run.stdout, run.stderr
    assert run.stderr.count("compat_patches: Triton cannot build") == 1
