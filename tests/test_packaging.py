import email
import json
import shutil
import zipfile

import pytest

from tests.environments import SOURCES, build, copy_project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The checkout, as after someone has added a library and not touched pyproject.toml."""
    folder = copy_project(tmp_path_factory.mktemp("project"))
    for name in ("__init__.py", "deeper/table.json", "__pycache__/stale.pyc"):
        file = folder / "patches/new_library" / name
        file.parent.mkdir(exist_ok=True)
        file.touch()
    return folder


@pytest.fixture(scope="module")
def wheel_from_sdist(project, tmp_path_factory):
    unpacked = tmp_path_factory.mktemp("sdist")
    shutil.unpack_archive(build("sdist", project), unpacked)
    with zipfile.ZipFile(build("wheel", next(unpacked.iterdir()))) as archive:
        yield archive


def test_the_wheel_holds_every_file_under_one_name(project, wheel_from_sdist):
    files = [file.relative_to(project) for name in SOURCES for file in (project / name).rglob("*") if file.is_file()]
    expected = {
        "compat_patches/" + file.as_posix().removeprefix("compat_patches/") for file in files if file.suffix != ".pyc"
    }
    assert "compat_patches/patches/new_library/deeper/table.json" in expected
    assert {name for name in wheel_from_sdist.namelist() if ".dist-info/" not in name} == expected


def test_installing_asks_for_none_of_the_users_libraries(wheel_from_sdist):
    (name,) = [name for name in wheel_from_sdist.namelist() if name.endswith("/METADATA")]
    requirements = email.message_from_bytes(wheel_from_sdist.read(name)).get_all("Requires-Dist")
    assert [line.partition(">")[0] for line in requirements if "extra ==" not in line] == ["packaging", "wrapt"]


def test_an_installation_finds_its_patches_and_is_not_enabled(installed):
    report = json.loads(installed.run("compat-patches", "report", "--json").stdout)
    assert {patch["state"] for patch in report["patches"]} == {"not installed", "waiting"}
    code = "import sys, pkgutil; print('compat_patches' in sys.modules, *(m.name for m in pkgutil.iter_modules(%r)))"
    started = installed.run("python", "-c", code % [str(installed.site_packages)])
    assert started.stdout.split() == ["False", "compat_patches", "packaging", "wrapt"]
