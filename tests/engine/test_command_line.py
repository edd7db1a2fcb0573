"""Start-up and the report, in an interpreter that has nothing but our two requirements."""

import json
from pathlib import Path

import packaging
import pytest
import wrapt

import compat_patches
from compat_patches.registry import declared_patches
from tests.processes import run_python

IDS = [patch.id for patch, _ in declared_patches()]
PACKAGES = ["torch", "triton", "transformers", "autoawq", "auto-gptq", "accelerate", "optimum", "peft"]


@pytest.fixture
def bare(tmp_path):
    for requirement in (packaging, wrapt):
        (tmp_path / requirement.__name__).symlink_to(Path(requirement.__file__).parent)
    return lambda *arguments, **options: run_python("-S", *arguments, PYTHONPATH=str(tmp_path), **options)


def test_the_import_is_silent_and_loads_nothing_slow(bare):
    code = "import sys; old = set(sys.modules); import compat_patches; sys.stdout.write(' '.join({*sys.modules} - old))"
    slow = {"torch", "triton", "transformers", "wrapt", "packaging", "typing", "re", "inspect", "logging", "json"}
    slow |= {"importlib.metadata", "compat_patches.kernels", "compat_patches.layers"}
    for result in (bare("-c", code), run_python("-c", code)):
        loaded = set(result.stdout.split())
        assert "compat_patches.patches.autoawq" in loaded and not loaded & slow
        assert result.stderr == ""
    assert bare("-c", "import compat_patches").stdout == ""


def test_json_without_any_library(bare):
    result = bare("-m", "compat_patches", "report", "--json")
    report = json.loads(result.stdout)
    assert (report["schema"], report["packages"], result.stderr) == (1, dict.fromkeys(PACKAGES), "")
    assert [patch["id"] for patch in report["patches"]] == IDS
    for patch in report["patches"]:
        assert patch.keys() == {"id", "state", "reason"} and patch["reason"]
        assert patch["state"] == ("waiting" if patch["id"].startswith("mixtral") else "not installed")


def test_the_text_is_the_default_and_shows_settings(bare):
    text = bare("-m", "compat_patches", COMPAT_PATCHES_DISABLE="autoawq.fast-kernel").stdout
    assert "  torch         not installed\n" in text
    assert "  autoawq.fast-kernel: disabled\n      named in COMPAT_PATCHES_DISABLE\n" in text
    assert bare("-m", "compat_patches", "report", COMPAT_PATCHES="off").stdout.count(": disabled\n") == len(IDS)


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


def test_version_and_usage(bare):
    assert bare("-m", "compat_patches", "--version").stdout.strip() == compat_patches.__version__
    result = bare("-m", "compat_patches", "reprot", check=False)
    assert result.returncode == 2 and "usage: compat-patches" in result.stderr and "Traceback" not in result.stderr
