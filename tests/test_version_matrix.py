import pytest

from compat_patches.engine.versions import ranges
from compat_patches.probing.check import CANNOT_CHECK, FIXED, NOT_AFFECTED, STILL_BROKEN, Result
from compat_patches.record import Range
from compat_patches.version_matrix import results
from tests.processes import ROOT

RECORDED = results.read_all()


@pytest.mark.parametrize(
    ("release", "outcome", "state", "problem"),
    [
        ("1.5", FIXED, "applied", None),
        ("2.0", NOT_AFFECTED, None, None),
        ("1.5", NOT_AFFECTED, "not needed", None),
        ("1.5", CANNOT_CHECK, None, None),
        ("1.5", NOT_AFFECTED, "applied", "the declared range holds a release without the fault"),
        ("1.5", STILL_BROKEN, "applied", "the patch does not cure the fault"),
        ("0.9", STILL_BROKEN, "not needed", "the fault shows outside the declared range"),
        ("2.0.post1", STILL_BROKEN, "not needed", "the fault shows outside the declared range"),
    ],
)
def test_a_range_can_be_wrong_in_either_direction(release, outcome, state, problem):
    result = Result("toy.fix", outcome, "", state=state)
    assert results.disagreement(result, Range("toy", "1.0", "2.0"), {"toy": release}) == problem


@pytest.mark.parametrize("stack", RECORDED)
def test_the_recorded_results_cover_every_patch_and_agree_with_the_ranges(stack):
    row = RECORDED[stack]
    of_its_libraries = {patch_id for patch_id in ranges() if row.packages.get(patch_id.partition(".")[0])}
    assert of_its_libraries <= row.patches.keys() <= ranges().keys()
    assert list(results.disagreements(RECORDED[stack])) == []


def test_every_pinned_stack_is_recorded_at_its_pins():
    for file in (ROOT / "version_matrix/stacks").glob("*-*.txt"):
        pins = dict(line.split("==") for line in file.read_text().splitlines() if "==" in line)
        found = {name: release.partition("+")[0] for name, release in RECORDED[file.stem].packages.items() if release}
        assert found.items() <= pins.items()


def test_a_partial_run_keeps_the_other_results_of_the_same_releases(tmp_path):
    row = RECORDED["transformers-4.46"]
    partial = row._replace(patches={"autoawq.cpu": row.patches["autoawq.cpu"]})
    for each in (row, partial):
        results.record("stack", each, tmp_path)
    assert results.read_all(tmp_path) == {"stack": row}
    results.record("stack", partial._replace(packages={"torch": "9"}), tmp_path)
    assert results.read_all(tmp_path)["stack"].patches == partial.patches
