import copy
import fnmatch
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module, machinery, reload, util

import pytest
import wrapt
from hypothesis import given, settings
from hypothesis import strategies as st

from compat_patches.engine.patterns import matches

from .conftest import CORE, wrapping

PATCHED = [1, "patched"]


@pytest.fixture
def armed(world):
    world.declare({"toy.core": wrapping("run")})
    world.apply()
    return world


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.text("ab.", max_size=6), st.text("ab.*", max_size=5))
def test_patterns_agree_with_fnmatch(name, pattern):
    assert matches(name, pattern) == fnmatch.fnmatchcase(name, pattern)


def test_only_matching_modules_are_patched(world):
    expected = {"toy.a.modeling_a": PATCHED, "toy.a.config_a": [1], "toy.b.kernels": PATCHED, "toy.b.my_kernels": [1]}
    for name in expected:
        world.write(name, CORE)
    world.declare({"toy.*.modeling_*": wrapping("run"), "*.b.kernels": wrapping("run")})
    world.apply()
    assert {name: import_module(name).run(1) for name in expected} == expected


def test_a_patch_waits_without_importing_its_target(armed):
    assert "toy" not in sys.modules
    import_module("toy")
    assert armed.status()[1:] == ("waiting", "toy 1.5; applies when toy.core is imported")
    assert "toy.core" not in sys.modules


def test_reloading_and_purging_keep_the_patch(armed):
    core = import_module("toy.core")
    assert reload(core).run(1) == PATCHED
    del sys.modules["toy.core"]
    fresh = import_module("toy.core")
    assert fresh is not core and fresh.run(1) == PATCHED
    armed.registry.undo()
    assert core.run(1) == fresh.run(1) == reload(fresh).run(1) == [1]


def test_the_module_keeps_its_own_loader(armed):
    loader = copy.copy(util.find_spec("toy.core").loader)
    assert loader.get_source("toy.core") == CORE
    core = import_module("toy.core")
    assert type(core.__loader__) is type(core.__spec__.loader) is machinery.SourceFileLoader


def test_upstreams_own_import_errors_pass_through(world):
    world.write("toy.core", "1 / 0")
    world.declare({"toy.*": wrapping("run")})
    world.apply()
    with pytest.raises(ZeroDivisionError):
        import_module("toy.core")
    with pytest.raises(ModuleNotFoundError):
        import_module("toy.absent")
    assert world.status().state == "waiting"


def test_a_lazily_loaded_module_is_patched_as_it_wakes(armed):
    spec = util.find_spec("toy.core")
    spec.loader = util.LazyLoader(spec.loader)
    core = sys.modules["toy.core"] = util.module_from_spec(spec)
    spec.loader.exec_module(core)
    assert armed.status().state == "waiting"
    assert core.run(1) == PATCHED


def test_other_lazy_modules_stay_asleep(armed):
    armed.write("toy.sleeper", "raise AssertionError('woken')")
    spec = util.find_spec("toy.sleeper")
    spec.loader = util.LazyLoader(spec.loader)
    sys.modules["toy.sleeper"] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["toy.sleeper"])
    armed.apply()
    assert import_module("toy.core").run(1) == PATCHED


def test_a_module_that_replaces_itself_is_patched_in_its_new_form(armed):
    armed.write("toy.core", "import sys\nnew = sys.modules[__name__] = type(sys)(__name__)\nnew.run = lambda x: [x]")
    assert import_module("toy.core").run(1) == PATCHED


def test_an_entry_that_is_no_module_is_left_alone(armed):
    armed.write("toy.core", "import sys\nsys.modules[__name__] = 7")
    assert import_module("toy.core") == 7
    armed.apply()
    assert armed.status().state == "waiting"


def test_a_half_imported_module_waits_until_it_is_whole(world):
    world.write("toy.core", f"import toy\ntoy.midway()\n{CORE}")
    world.declare({"toy.core": wrapping("run")})
    midway = []
    import_module("toy").midway = lambda: (world.apply(), midway.append(world.status().state))
    core = import_module("toy.core")
    assert (midway, world.status().state, core.run(1)) == (["waiting"], "applied", PATCHED)


def test_circular_imports_are_patched(world):
    world.write("toy.core", f"import toy.extra\n{CORE}")
    world.write("toy.extra", f"import toy.core\n{CORE}")
    world.declare({"toy.*": wrapping("run")})
    world.apply()
    assert import_module("toy.core").run(1) == import_module("toy.extra").run(1) == PATCHED


def test_a_module_loaded_by_path_can_be_announced(world, tmp_path):
    announcers = []
    world.declare({"toy.core": lambda module, editor: announcers.append(editor.announce), "toy.far": wrapping("run")})
    world.apply()
    import_module("toy.core")
    spec = util.spec_from_file_location("toy.far", tmp_path / "toy/extra.py")
    far = util.module_from_spec(spec)
    spec.loader.exec_module(far)
    announcers[0](far)
    announcers[0](far)
    assert far.run(1) == PATCHED


@pytest.mark.parametrize("ours_first", [True, False])
def test_wrapts_import_hooks_work_beside_ours(armed, ours_first):
    seen = []
    wrapt.register_post_import_hook(seen.append, "toy.core")
    sys.meta_path.insert(int(ours_first), wrapt.importer.ImportHookFinder())
    if ours_first:
        armed.apply()
    core = import_module("toy.core")
    assert (seen, core.run(1)) == ([core], PATCHED)


def test_apply_recovers_from_a_finder_that_went_in_front(armed):
    sys.meta_path.insert(0, machinery.PathFinder)
    core = import_module("toy.core")
    assert (core.run(1), armed.status().state) == ([1], "waiting")
    armed.apply()
    assert core.run(1) == reload(core).run(1) == PATCHED


def test_undo_removes_the_finder(world):
    before = list(sys.meta_path)
    world.declare({"toy.core": wrapping("run")})
    world.apply()
    world.apply()
    assert sys.meta_path[1:] == before
    world.registry.undo()
    assert sys.meta_path == before


def test_threads_patch_side_by_side_and_each_module_once(world):
    both_fixing, fixed = threading.Barrier(2, timeout=30), []

    def fix(module, editor):
        both_fixing.wait()
        fixed.append(module.__name__)
        wrapping("run")(module, editor)

    world.declare({"toy.*": fix})
    world.apply()
    import_module("toy")
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda name: import_module(name).run(1), ["toy.core", "toy.extra"] * 3))
    assert (results, sorted(fixed)) == ([PATCHED] * 6, ["toy.core", "toy.extra"])
