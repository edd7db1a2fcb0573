"""Every patch's probe on the real libraries: the fault shows with the patch off, and is gone with it on."""

import json
import re

import pytest

from compat_patches.cli.explain import explain_error
from compat_patches.engine.versions import ranges
from compat_patches.probing.check import CANNOT_CHECK, FIXED, NOT_AFFECTED
from compat_patches.record import APPLIED
from compat_patches.version_matrix import results
from tests.processes import run_python

pytestmark = pytest.mark.slow

BEYOND_THIS_MACHINE = (
    r"is not installed$|needs? an? (second |NVIDIA )?GPU|MIXTRAL_OFFLOADING|the probe does not run on it"
)
SILENT_FAULTS = {
    "autoawq": ("cpu", "router-scaling", "saving", "calibration", "fusing"),
    "auto-gptq": ("torch-init", "saving", "v2-checkpoints"),
}


@pytest.fixture(scope="module")
def verified():
    return json.loads(run_python("-m", "compat_patches", "verify", "--json", check=False).stdout)


@pytest.fixture(scope="module")
def row(verified):
    return results.from_verify(verified, "this stack")


@pytest.mark.parametrize("patch_id", ranges())
def test_the_probe_agrees_with_the_range(row, patch_id):
    result = row.patches[patch_id]
    if result.outcome == CANNOT_CHECK:
        assert re.search(BEYOND_THIS_MACHINE, result.reason), result.reason  # and not a hang or a failed import
        pytest.skip(result.reason)
    assert results.disagreement(result, ranges()[patch_id], row.packages) is None, result.reason
    assert result.outcome == (FIXED if result.state == APPLIED else NOT_AFFECTED)


@pytest.mark.parametrize(("library", "fault"), [(name, each) for name, all_ in SILENT_FAULTS.items() for each in all_])
def test_no_silent_fault_goes_unchecked(row, library, fault):
    if row.packages[library] is None:
        pytest.skip(f"{library} is not installed")
    assert row.patches[f"{library}.{fault}"].outcome == FIXED


@pytest.mark.parametrize("patch_id", ranges())
def test_explain_reads_the_real_traceback_of_each_fault(verified, patch_id, capsys):
    (traceback,) = [found["fault_traceback"] for found in verified["patches"] if found["id"] == patch_id]
    if not traceback:
        pytest.skip("the fault does not show on this stack")
    explain_error(f"CUDA extension not installed.\n{traceback}")
    named = [line for line in capsys.readouterr().out.splitlines() if line in ranges()]
    innermost_file = re.findall(r'File "(.*?)"', traceback)[-1]
    is_silent = "/probes/" in innermost_file and "\nAssertionError" in traceback  # only the probe noticed it
    assert set(named) <= {patch_id} if is_silent else patch_id in named, traceback
