"""Runs the tests that need two GPUs on a machine with one, which two_gpus.c shows to torch as cuda:0 and cuda:1."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.conftest import GPUS
from tests.processes import run_python

# Inductor's own launcher asks the driver for a second context, which this GPU does not have.
BEYOND_THE_PRETENCE = "tests/patches/test_device_guards.py::test_a_kernel_compiles_into_one_graph_on_real_gpus[cuda:1]"


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(GPUS > 1, reason="they run on the real GPUs")
def test_the_tests_for_two_gpus_pass(tmp_path):
    library = tmp_path / "two_gpus.so"
    source = Path(__file__).with_name("two_gpus.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-ldl", "-lpthread"], check=True)
    arguments = ("-m", "pytest", "-q", "-m", "two_gpus", "--deselect", BEYOND_THE_PRETENCE)
    assert re.search(r"\b\d+ passed", run_python(*arguments, LD_PRELOAD=str(library)).stdout)
