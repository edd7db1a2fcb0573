"""CI skips the tests that need a GPU, so `scripts/test-gpu` must not leave one out."""

import os
import subprocess

import pytest

from tests.conftest import GPU_PLACES
from tests.processes import ROOT, run_python

NEW_FILE = """
import pytest

@pytest.mark.gpu
def test_one(): pass

@pytest.mark.parametrize("count", [0, pytest.param(2, marks=pytest.mark.two_gpus)])
def test_some(count): pass
"""


@pytest.mark.slow
def test_it_runs_a_marked_test_wherever_that_is(tmp_path):
    python = tmp_path / "python"  # which passes the script's check for a GPU, and shows the command after that
    python.write_text('#!/bin/sh\n[ "$1" = -c ] || printf "%s\\n" "$@"\n')
    python.chmod(0o755)
    variables = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "WORKERS": "0"}
    command = subprocess.check_output([ROOT / "scripts/test-gpu"], env=variables, text=True).splitlines()
    assert not [word for word in command if (ROOT / word).exists()], "it must search all of tests/"

    (tmp_path / "test_new.py").write_text(NEW_FILE)
    found = run_python(*command, "-p", "tests.conftest", "--collect-only", "-q", tmp_path / "test_new.py").stdout
    assert [line.partition("::")[2] for line in found.splitlines() if "::" in line] == ["test_one", "test_some[2]"]


def test_the_places_that_need_no_mark_exist():
    assert [place for place in GPU_PLACES if not (ROOT / "tests" / place).exists()] == []
