from importlib import import_module, reload

import pytest

from compat_patches.engine import versions
from compat_patches.record import NotNeeded, Unrecognised, Unrelated

from .conftest import CORE, adding, wrapping


def raising(error):
    def fix(module, editor):
        wrapping("run", "Layer.forward")(module, editor)
        raise error

    return fix


@pytest.mark.parametrize("library_first", [True, False])
def test_a_failure_rolls_back_every_module_and_warns_once(world, recwarn, library_first):
    world.declare({"toy.core": wrapping("run"), "toy.extra": raising(KeyError("oops"))})
    if not library_first:
        world.apply()
    core, extra = import_module("toy.core"), import_module("toy.extra")
    world.apply()
    assert core.run(1) == extra.run(1) == extra.Layer().forward(1) == reload(core).run(1) == [1]
    assert world.status()[1:] == ("failed", "KeyError while patching toy.extra: 'oops'")
    world.registry.undo()
    world.apply()
    (warning,) = recwarn
    assert "toy.fix failed and was rolled back" in str(warning.message)


def test_a_failed_patch_is_taken_out_from_between_two_others(world):
    world.declare({"toy.*": wrapping("run", mark="inner")}, id="toy.inner")
    world.declare({"toy.core": wrapping("run"), "toy.extra": raising(KeyError())})
    world.declare({"toy.*": wrapping("run", mark="outer")}, id="toy.outer")
    core = import_module("toy.core")
    original = core.run
    world.apply()
    assert core.run(1) == [1, "inner", "patched", "outer"]
    with pytest.warns(RuntimeWarning):
        extra = import_module("toy.extra")
    assert core.run(1) == extra.run(1) == [1, "inner", "outer"]
    assert [status.state for status in world.registry.status()] == ["applied", "failed", "applied"]
    world.registry.undo()
    assert core.run is original


@pytest.mark.filterwarnings("error")
def test_the_import_succeeds_even_when_warnings_are_errors(world, capsys):
    world.declare({"toy.core": raising(ImportError("no triton"))})
    world.apply()
    assert import_module("toy.core").run(1) == [1]
    assert "no triton" in capsys.readouterr().err


def test_strict_rolls_back_and_raises_on_every_try(world, monkeypatch, recwarn):
    monkeypatch.setenv("COMPAT_PATCHES_STRICT", "1")
    world.declare({"toy.core": wrapping("run"), "toy.extra": raising(KeyError("oops"))})
    world.apply()
    core = import_module("toy.core")
    for _ in range(2):
        with pytest.raises(KeyError, match="oops"):
            import_module("toy.extra")
    assert (core.run(1), world.status().state, len(recwarn)) == ([1], "failed", 0)


@pytest.mark.parametrize(
    ("declined", "state"), [(Unrecognised, "unrecognised"), (NotNeeded, "not needed"), (Unrelated, "waiting")]
)
def test_declining_is_silent_and_changes_nothing(world, monkeypatch, recwarn, declined, state):
    monkeypatch.setenv("COMPAT_PATCHES_STRICT", "1")
    world.declare({"toy.core": raising(declined("why"))})
    world.apply()
    assert (import_module("toy.core").run(1), world.status().state, len(recwarn)) == ([1], state, 0)
    assert world.status().reason.endswith("why") == (declined is not Unrelated)


@pytest.mark.parametrize(
    ("path", "parameters"), [("gone", ()), ("Gone.forward", ()), ("Layer", ()), ("run", ("y",)), ("run", ("x", "y"))]
)
def test_force_does_not_skip_the_structure_check(world, monkeypatch, path, parameters):
    monkeypatch.setenv("COMPAT_PATCHES_FORCE", "toy.fix")
    world.declare({"toy.core": lambda module, editor: editor.wrap(path, adding("patched"), parameters)}, since="9")
    world.apply()
    assert (import_module("toy.core").run(1), world.status().state) == ([1], "unrecognised")
    assert path in world.status().reason


def test_one_unknown_module_is_reported_while_the_others_are_patched(world):
    world.declare({"toy.core": wrapping("run"), "toy.extra": wrapping("gone")})
    world.apply()
    import_module("toy.extra")
    assert import_module("toy.core").run(1) == [1, "patched"]
    assert world.status()[1:] == ("applied", "toy 1.5; toy.extra has no gone")


def test_a_patch_is_not_applied_until_its_own_library_is_patched(world):
    world.write("toy_loader", CORE)
    world.declare({"toy.core": wrapping("run"), "toy.extra": wrapping("run"), "toy_loader": wrapping("run")})
    world.apply()
    import_module("toy")
    assert (import_module("toy_loader").run(1), world.status().state) == ([1, "patched"], "waiting")
    import_module("toy.extra")
    assert world.status().state == "applied"


@pytest.mark.parametrize("since", ["1.0", "2.0"])
def test_a_patch_for_an_absent_library_says_so_though_its_range_is_anothers(world, monkeypatch, since):
    monkeypatch.setitem(versions.PACKAGES, "toy-absent", ("toy_absent",))
    world.declare({"toy.core": wrapping("run")}, id="toy-absent.fix", since=since)
    world.apply()
    import_module("toy.core")
    assert world.status("toy-absent.fix")[1:] == ("not installed", "toy-absent is not installed")


@pytest.mark.parametrize(("remark", "text"), [(lambda: "it is fast", "it is fast"), (lambda: 1 / 0, "ZeroDivision")])
def test_a_remark_joins_the_reason_even_if_it_fails(world, remark, text):
    world.declare({"toy.core": lambda module, editor: setattr(editor, "remark", remark)})
    world.apply()
    import_module("toy.core")
    assert world.status().state == "applied" and text in world.status().reason
