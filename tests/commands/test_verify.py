"""`verify` on a plugin whose probes end in every way. `test_probes` has the real ones."""

import json

import pytest

from tests.processes import run_python

pytestmark = pytest.mark.slow

PLUGIN = """
from compat_patches import Patch
PATCHES = [
    Patch(f"toy.{name}", "symptom", "cause", "link", {"colorsys": "parts:fix" if name == "cured" else "parts:idle"},
          probe=f"parts:{name}")
    for name in ("cured", "absent", "declined", "uncured", "crashing", "hanging")
]
"""
PARTS = """
import os, time
from compat_patches.record import CannotCheck

def fix(module, editor): editor.add("MENDED", True)
def idle(module, editor): pass

def cured():
    import colorsys
    assert hasattr(colorsys, "MENDED"), "it is not mended"

def absent(): pass
def declined(): raise CannotCheck("needs a second GPU")
def uncured(): raise AssertionError("it is wrong")
def crashing(): print("last words", flush=True); os.abort()
def hanging(): time.sleep(600)
"""


@pytest.fixture
def verify(installed, tmp_path):
    for name, text in {
        "toy-1.dist-info/entry_points.txt": "[compat_patches]\ntoy = toy:PATCHES\n",
        "toy/__init__.py": PLUGIN,
        "toy/parts.py": PARTS,
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return lambda *words, **options: installed.run("compat-patches", "verify", *words, PYTHONPATH=tmp_path, **options)


def test_three_outcomes_exit_with_zero_whatever_the_user_has_turned_off(verify):
    result = verify("toy.cured", "toy.absent,TOY.DECL*", COMPAT_PATCHES="0")
    assert result.stdout.splitlines() == [
        "toy.cured: reproduced, fixed",
        "    with the patch off: AssertionError: it is not mended",
        "toy.absent: not affected",
        "    the probe passes with the patch off",
        "toy.declined: cannot check here",
        "    needs a second GPU",
        "",
        "1 reproduced, fixed; 1 not affected; 1 cannot check here; 0 still broken",
    ]
    assert "[2/3] toy.absent" in result.stderr


def test_a_fault_or_a_crash_fails_the_run_and_the_others_go_on(verify):
    report = json.loads(verify("--json", "toy.uncured", "toy.crashing", "toy.cured", exit_code=1).stdout)
    found = {patch["id"]: f"{patch['outcome']}: {patch['reason']}" for patch in report["patches"]}
    assert found["toy.uncured"].startswith("still broken") and found["toy.uncured"].endswith("it is wrong")
    assert found["toy.crashing"].startswith("still broken") and "exit code -6. last words" in found["toy.crashing"]
    assert found["toy.cured"].startswith("reproduced, fixed")


def test_a_probe_that_hangs_is_stopped(verify, tmp_path):
    code = "import toy; from compat_patches.probing.check import check; print(*check(toy.PATCHES[-1], 'toy', 1)[1:3])"
    assert (
        run_python("-c", code, PYTHONPATH=str(tmp_path)).stdout
        == "cannot check here the probe did not end within 1 s\n"
    )
