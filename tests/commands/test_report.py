"""The report, in an interpreter that has nothing but our two requirements."""

import json
import os
import subprocess
import sys
from pathlib import Path

import packaging
import pytest
import wrapt

from compat_patches.cli.machine import ROUTES
from compat_patches.engine.declarations import declared_patches
from tests.processes import ROOT, run_python

IDS = [patch.id for patch, _ in declared_patches()]
PACKAGES = ["torch", "triton", "transformers", "autoawq", "auto-gptq", "bitsandbytes", "accelerate", "optimum", "peft"]


@pytest.fixture
def bare(tmp_path):
    for requirement in (packaging, wrapt):
        (tmp_path / requirement.__name__).symlink_to(Path(requirement.__file__).parent)
    return lambda *arguments, **options: run_python("-S", *arguments, PYTHONPATH=str(tmp_path), **options)


def test_json_without_any_library(bare):
    result = bare("-m", "compat_patches", "report", "--json")
    report = json.loads(result.stdout)
    assert (report["schema"], report["packages"], result.stderr) == (1, dict.fromkeys(PACKAGES), "")
    assert [patch["id"] for patch in report["patches"]] == IDS
    for patch in report["patches"]:
        assert patch.keys() == {"id", "state", "reason"} and patch["reason"]
        assert patch["state"] == ("waiting" if patch["id"].startswith("mixtral") else "not installed")


def test_the_text_is_the_default_and_says_what_to_do(bare):
    text = bare("-m", "compat_patches", COMPAT_PATCHES_DISABLE="autoawq.fast-kernel", COLUMNS="120").stdout
    assert "Settings   COMPAT_PATCHES_DISABLE=autoawq.fast-kernel\nInstalled  none of the libraries\n" in text
    assert "pip install torch transformers accelerate\n" in text
    assert "turned off: autoawq.fast-kernel. Unset COMPAT_PATCHES_DISABLE\n" in text
    assert "Patches    autoawq: 1 disabled\n" in text and "peft" not in text


def test_all_lists_each_patch(bare):
    text = bare("-m", "compat_patches", "--all", COMPAT_PATCHES="off").stdout
    assert all(f" {patch_id}: disabled (" in text for patch_id in IDS) and "every patch is off" in text


def test_the_report_imports_targets_and_survives_noisy_and_broken_ones(bare, tmp_path):
    for name, source in {
        "triton/__init__.py": "__version__ = '99.0'; print('noise')",
        "triton/runtime/jit.py": "class KernelInterface:\n    def __getitem__(self, grid): ...",
        "awq/__init__.py": "raise ImportError('needs an older transformers')",
        "autoawq-0.2.9.dist-info/METADATA": "Name: autoawq\nVersion: 0.2.9\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    result = bare("-m", "compat_patches", "report", "--json", COMPAT_PATCHES_LOG="info")
    report = json.loads(result.stdout)
    patches = {patch["id"]: f"{patch['state']}: {patch['reason']}" for patch in report["patches"]}
    assert (report["packages"]["triton"], report["packages"]["autoawq"]) == ("99.0", "0.2.9")
    assert patches["triton.device-guard"].startswith("applied: triton 99.0, untested")
    assert patches["autoawq.fast-kernel"].startswith("waiting")
    assert patches["autoawq.fast-kernel"].endswith("ImportError: needs an older transformers")
    assert "triton.device-guard: applied" in result.stderr
    failure, _, untested = report["problems"]
    assert failure.startswith("importing awq fails here with ImportError: needs an older transformers")
    assert "uninstall it" in failure and untested.startswith("untested: triton 99.0 (tested up to")


FAKE_TORCH = """
from types import SimpleNamespace as Fields
__version__ = "2.5.1"
class cuda:
    device_count = lambda: 2
    def get_device_properties(index):
        return Fields(name="Card", major=8, minor=9, total_memory=24 * 2**30)
"""


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (FAKE_TORCH, "2 of Card, capability 8.9, 24 GiB"),
        (FAKE_TORCH.replace("lambda: 2", "lambda: 0"), "torch sees none"),
        (FAKE_TORCH.replace("lambda: 2", "lambda: 1 / 0"), "unknown, because of ZeroDivisionError"),
        ("raise OSError('no libcudnn')", "unknown, because importing torch fails here with OSError: no libcudnn"),
        ("import os; os._exit(132)", "unknown, because importing torch ends the process, with exit code 132"),
    ],
    ids=["two", "none", "broken driver", "broken torch", "fatal torch"],
)
def test_the_gpus_are_named_or_the_reason_why_not(bare, tmp_path, source, line):
    (tmp_path / "torch.py").write_text(source)
    assert f"\nGPUs       {line}" in bare("-m", "compat_patches").stdout


def test_the_versions_are_out_before_torch_is_imported(tmp_path):
    log = tmp_path / "log"
    (tmp_path / "torch.py").write_text(f"import os, shutil; shutil.copy('{log}', '{log}.early'); os._exit(1)")
    with log.open("w") as output:
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)]), "PYTHONUNBUFFERED": ""}
        subprocess.run([sys.executable, "-m", "compat_patches"], stdout=output, env=variables, check=True)
    early, whole = (tmp_path / "log.early").read_text(), log.read_text()
    assert " transformers " in early and "Patches" not in early
    assert whole.index("\nGPUs") < whole.index("\nProblems   importing torch ends") < whole.index("\nPatches")


@pytest.mark.parametrize(
    ("words", "exit_code", "complaint"),
    [
        ("explain <&-", 2, "standard input is closed"),
        ("explain 0>/dev/null", 1, "cannot read or write"),
        ("explain '*' >&-", 1, "standard output is closed"),
        ("report >&-", 1, "standard output is closed"),
        ("report >/dev/full", 1, "No space left"),
        ("--help >/dev/full", 1, "No space left"),
        ("nonsense 2>&-", 2, ""),
        ("nonsense 2>/dev/full", 2, ""),
    ],
)
def test_a_closed_or_full_stream_gets_one_line(words, exit_code, complaint):
    command = f"PYTHONUNBUFFERED= '{sys.executable}' -m compat_patches {words}"
    result = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (exit_code, "")
    assert complaint in result.stderr and result.stderr.count("\n") == bool(complaint)


def test_a_narrow_terminal_loses_nothing(bare):
    narrow, wide = (bare("-m", "compat_patches", COLUMNS=columns).stdout for columns in ("44", "400"))
    assert max(map(len, narrow.splitlines())) <= 44
    assert narrow.split() == wide.split()


@pytest.mark.slow
def test_the_real_libraries_get_a_kernel_for_each_format(device):
    pytest.importorskip("triton")
    result = run_python("-m", "compat_patches", "--json", COMPAT_PATCHES_DISABLE="auto-gptq.fast-kernel")
    report = json.loads(result.stdout)
    kernels = {row["patch"]: row["kernel"] for row in report["kernels"]}
    assert kernels.keys() == {"transformers.load-quantized", *(patch_id for _, _, patch_id in ROUTES)} <= set(IDS)
    assert kernels["auto-gptq.fast-kernel"] == "none of ours (disabled: named in COMPAT_PATCHES_DISABLE)"
    expected = "our Triton kernels run" if device == "cuda" else "plain torch runs, because the Triton kernels need an"
    assert kernels["mixtral-offloading.fast-kernel"].startswith(f"once it is imported, {expected}")
    assert kernels["autoawq.fast-kernel"].startswith(expected if report["packages"]["autoawq"] else "nothing")
    (hqq,) = [row for row in report["kernels"] if (row["format"], row["route"]) == ("HQQ", "transformers")]
    assert hqq["kernel"].startswith(f"our loader reads it, and {expected}")
    assert report["speed"][-1].startswith("slow") == (device == "cpu")
    assert any(problem.startswith("turned off: auto-gptq.fast-kernel") for problem in report["problems"])
    assert bool(report["gpus"]) == (device == "cuda")


@pytest.mark.slow
def test_with_the_real_libraries_it_fits_a_screen_and_repeats_nothing():
    lines = run_python("-m", "compat_patches", COLUMNS="80").stdout.splitlines()
    assert len(set(lines)) == len(lines) <= 24 and max(map(len, lines)) <= 80
