"""What holds for every patch. A new one is covered as soon as it is declared."""

import importlib
import json
import re

import pytest

from compat_patches.engine.declarations import built_in_patches
from compat_patches.engine.versions import ranges
from tests import life_cycle
from tests.processes import in_fresh_process

DECLARED = {patch.id: (patch, package) for patch, package in built_in_patches()}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("life_cycle")
    for order in (life_cycle.patches_first, life_cycle.libraries_first):
        in_fresh_process(order, str(folder))
    return {step: found for file in folder.glob("*.json") for step, found in json.loads(file.read_bytes()).items()}


@pytest.fixture(params=DECLARED)
def patch_id(request):
    return request.param


@pytest.fixture
def edits(seen, patch_id):
    found = seen["libraries first"][patch_id]
    if not found["edits"]:
        assert found["state"] != "applied" or DECLARED[patch_id][0].during_import, "applied, yet it changed nothing"
        pytest.skip(f"changes nothing on this stack: {found['state']} ({found['reason']})")
    return found["edits"]


def test_ids_are_unique_and_are_those_of_the_ranges():
    assert sorted(patch.id for patch, _ in built_in_patches()) == sorted(ranges())


def test_the_record_is_complete(patch_id):
    patch, package = DECLARED[patch_id]
    assert re.fullmatch(r"[a-z-]+\.[a-z0-9-]+", patch.id)
    assert patch.symptom and patch.cause.endswith(".") and patch.upstream.startswith("https://")
    assert isinstance(patch.errors, tuple) and isinstance(patch.clues, tuple) and patch.probe
    importlib.import_module("transformers.modeling_utils")  # a fix's file is written to be imported after its target
    for reference in filter(None, [*patch.fixes.values(), patch.probe, patch.during_import]):
        file, name = reference.split(":")
        assert callable(getattr(importlib.import_module(f".{file}", package), name))


@pytest.mark.slow
def test_the_order_of_imports_does_not_matter(seen, patch_id):
    first, second = seen["patches first"][patch_id], seen["libraries first"][patch_id]
    assert first["state"] not in ("failed", "unrecognised", "disabled"), first["reason"]
    assert first["edits"] == second["edits"]
    if not DECLARED[patch_id][0].during_import:  # its work is over once the library is in
        assert first["state"] == second["state"]


@pytest.mark.slow
def test_applying_twice_changes_nothing_more(seen, patch_id, edits):
    assert seen["applied twice"][patch_id]["edits"] == edits


@pytest.mark.slow
def test_a_reload_is_patched_again(seen, patch_id, edits):
    assert seen["reloaded"][patch_id]["state"] == "applied"
    assert set(seen["reloaded"][patch_id]["edits"]) == set(edits)


@pytest.mark.slow
def test_it_can_be_turned_off_alone(seen, patch_id, edits):
    without = seen[f"without {patch_id}"]
    assert (without[patch_id]["state"], without[patch_id]["edits"]) == ("disabled", [])
    others = [without[other] for other in DECLARED if other != patch_id]
    assert not [other for other in others if other["state"] in ("failed", "unrecognised", "disabled")]
    only_its_own = set(edits).difference(*(other["edits"] for other in others))
    assert not only_its_own & set(without["changed"])


@pytest.mark.slow
def test_undo_restores_upstreams_very_objects(seen):
    assert seen["libraries first"]["changed"]
    assert seen["undone"]["changed"] == []
    assert {seen["undone"][patch_id]["state"] for patch_id in DECLARED} == {"disabled"}
