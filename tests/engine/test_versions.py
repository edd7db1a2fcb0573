from importlib import import_module

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compat_patches.engine import versions
from compat_patches.engine.versions import Range, installed_version, judge

from .conftest import wrapping

seeded = settings(derandomize=True, deadline=None, database=None)
releases = st.tuples(*[st.integers(0, 11)] * 3)
early = st.sampled_from([".dev0", ".dev20240101", "a0", "rc1"])
late = st.sampled_from(["", ".post2"])
local = st.sampled_from(["", "+cu124", "+git1a2b3c.nv24.12"])


def dotted(release):
    return ".".join(map(str, release))


@pytest.mark.parametrize(
    ("version", "state"),
    [
        ("0.2.6", "not needed"),
        ("0.2.7.dev0", None),
        ("0.2.7", None),
        ("0.2.7.post2", None),
        ("0.2.7.post2+cu121", None),
        ("0.2.7.post3.dev1", None),
        ("0.2.7.post3", "not needed"),
        ("0.2.7.post3+cu121", "not needed"),
        ("0.2.10", "not needed"),
        ("unknown", "unrecognised"),
        ("", "unrecognised"),
        (None, "not installed"),
    ],
)
def test_a_fix_that_came_in_a_post_release(version, state):
    assert judge(Range("autoawq", "0.2.7", "0.2.7.post3"), version, forced=False).state == state


@seeded
@given(releases, releases, releases, late, local)
def test_a_release_is_in_the_half_open_range(since, fixed_in, release, suffix, build):
    verdict = judge(Range("toy", dotted(since), dotted(fixed_in)), dotted(release) + suffix + build, forced=False)
    assert verdict.state == (None if since <= release < fixed_in else "not needed")


@seeded
@given(st.lists(releases, min_size=2, max_size=2, unique=True).map(sorted), early, local)
def test_a_development_build_at_either_edge_gets_the_patch(edges, suffix, build):
    for edge in edges:
        assert judge(Range("toy", *map(dotted, edges)), dotted(edge) + suffix + build, forced=False).state is None


@seeded
@given(releases, releases, local)
def test_a_newer_release_gets_the_patch_and_is_called_untested(tested, release, build):
    verdict = judge(Range("toy", tested=dotted(tested)), dotted(release) + build, forced=False)
    assert (verdict.state, "untested" in verdict.reason) == (None, release > tested)


@seeded
@given(st.text() | st.text("0123456789.+-!devpostrc "))
def test_any_text_gets_a_reason_and_can_be_forced(version):
    affected = Range("toy", "1.0", "2.0")
    assert "toy" in judge(affected, version, forced=False).reason
    assert judge(affected, version, forced=True).state is None


def test_the_imported_module_outranks_metadata_under_another_name(world, tmp_path, monkeypatch):
    monkeypatch.setitem(versions.PACKAGES, "toy", ("toy", "toy-windows"))
    (tmp_path / "toy_windows-3.0.dist-info").mkdir()
    (tmp_path / "toy_windows-3.0.dist-info/METADATA").write_text("Name: toy-windows\nVersion: 3.0\n")
    assert installed_version("toy") == "3.0"
    import_module("toy")
    assert installed_version("toy") == "1.5"


def test_a_stray_folder_is_not_an_installation(world, monkeypatch):
    monkeypatch.setitem(versions.PACKAGES, "toy-stray", ("toy_stray",))
    world.write("toy_stray.notes", "")
    world.declare({"toy_stray.core": wrapping("run")}, package="toy-stray")
    world.apply()
    assert world.status()[1:] == ("not installed", "toy-stray is not installed")


@pytest.mark.parametrize(
    ("source", "state", "reason"),
    [
        ("__version__ = '0.9'", "not needed", "predates 1.0"),
        ("__version__ = '2.0+cpu'", "not needed", "has upstream's fix"),
        ("__version__ = 'nightly'", "unrecognised", "'nightly'"),
        ("__version__ = (1, 5)", "unrecognised", "cannot read"),
        ("", "unrecognised", "cannot read"),
    ],
)
def test_outside_the_range_only_force_patches(world, monkeypatch, source, state, reason):
    world.write("toy.__init__", source)
    world.declare({"toy.core": wrapping("run")}, since="1.0", fixed_in="2.0")
    world.apply()
    core = import_module("toy.core")
    assert (core.run(1), world.status().state) == ([1], state)
    assert reason in world.status().reason

    monkeypatch.setenv("COMPAT_PATCHES_FORCE", "toy.*")
    world.apply()
    assert (core.run(1), world.status().state) == ([1, "patched"], "applied")
