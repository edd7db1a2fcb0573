"""Other packages' patches, in an environment that has our wheel and no torch."""

import json
import shutil

import pytest

from tests.environments import build
from tests.processes import ROOT

ID = "packaging.padded-names"
USE = "from packaging.utils import canonicalize_name; print(repr(canonicalize_name(' Torch ')))"
RECORD = (
    "from compat_patches import Patch\npatch = Patch('toy.fix', 'symptom', 'cause', 'link', {'toy': 'fixes:fix'})\n"
)


@pytest.fixture(scope="module")
def environment(installed, tmp_path_factory):
    source = shutil.copytree(ROOT / "docs/example_plugin", tmp_path_factory.mktemp("plugin") / "source")
    installed.install(build("wheel", source))
    return installed


@pytest.fixture
def plugin(tmp_path):
    """Call it with the source of a plugin's `__init__`. It returns the variables that put the plugin on the path."""

    def write(source):
        for name, text in {
            "other-1.dist-info/entry_points.txt": "[a]\r\nb = c\r\n\r\n[compat_patches]\r\nother = other:PATCHES\r\n",
            "other/__init__.py": source,
        }.items():
            (tmp_path / name).parent.mkdir()
            (tmp_path / name).write_text(text)
        return {"PYTHONPATH": str(tmp_path)}

    return write


def states(result):
    return {patch["id"]: f"{patch['state']}: {patch['reason']}" for patch in json.loads(result.stdout)["patches"]}


@pytest.mark.parametrize("first", ["compat_patches", "example_patches", "packaging.utils, compat_patches"])
def test_the_example_works_whatever_is_imported_first(environment, first):
    result = environment.run("python", "-c", f"import {first}; {USE}")
    assert (result.stdout, result.stderr) == ("'torch'\n", "")


def test_the_example_has_the_same_toggles(environment):
    result = environment.run("python", "-c", f"import compat_patches; {USE}", COMPAT_PATCHES_DISABLE="packaging.*")
    assert (result.stdout, result.stderr) == ("' torch '\n", "")


def test_the_example_is_reported_explained_and_verified(environment):
    assert states(environment.run("compat-patches", "report", "--json"))[ID].startswith("applied: packaging ")
    assert f"\n{ID}\n" in environment.run("compat-patches", "explain", "InvalidName: name is invalid: ' a '").stdout
    assert f"{ID}: reproduced, fixed" in environment.run("compat-patches", "verify", ID).stdout


def test_verify_without_torch_checks_what_it_can(environment):
    results = json.loads(environment.run("compat-patches", "verify", "--json").stdout)["patches"]
    assert {result["outcome"] for result in results if result["id"] != ID} == {"cannot check here"}


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import absent", "No module named 'absent'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("", "has no attribute 'PATCHES'"),
        (RECORD + "PATCHES = patch", "expected a tuple of Patch records"),
        (RECORD + "PATCHES = [patch._replace(id='triton.device-guard')]", "is taken"),
        (RECORD + "PATCHES = [patch._replace(id='Toy Fix')]", "library.what-it-does"),
        (RECORD + "PATCHES = [patch._replace(errors='one string')]", "`errors` of toy.fix"),
        (RECORD + "PATCHES = [patch._replace(fixes={})]", "needs a dict"),
    ],
)
def test_a_broken_plugin_is_reported_and_the_others_work(environment, plugin, source, reason):
    result = environment.run("compat-patches", "report", "--json", **plugin(source))
    found = states(result)
    assert found["plugin.other"].startswith("failed") and reason in found["plugin.other"]
    assert found[ID].startswith("applied")
    assert result.stderr.count("plugin.other was left out") == 1


def test_a_plugin_with_a_broken_fix_does_not_break_the_import(environment, plugin):
    variables = plugin(RECORD + "PATCHES = [patch._replace(fixes={'colorsys': 'absent:fix'})]")
    result = environment.run("python", "-c", "import compat_patches, colorsys", **variables)
    assert result.stderr.count("toy.fix failed and was rolled back") == 1
