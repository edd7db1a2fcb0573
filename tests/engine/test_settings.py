import logging
from importlib import import_module

import pytest

from compat_patches.engine.settings import Settings, read_settings

from .conftest import wrapping

IDS = ("autoawq.device-guard", "autoawq.fast-kernel", "auto-gptq.fast-kernel")
DEFAULTS = Settings(True, frozenset(), frozenset(), "auto", False, None)


@pytest.mark.parametrize(
    ("variable", "value", "change"),
    [
        *[("", value, {"enabled": False}) for value in ("0", "false", " OFF ", "No")],
        *[("", value, {}) for value in ("1", "True", "on", "YES", "", "  ")],
        ("_STRICT", " Yes", {"strict": True}),
        ("_STRICT", "0", {}),
        ("_KERNELS", "Triton ", {"kernels": "triton"}),
        ("_KERNELS", "TORCH", {"kernels": "torch"}),
        ("_KERNELS", "auto", {}),
        ("_LOG", "INFO", {"log_level": logging.INFO}),
        ("_LOG", "10", {"log_level": logging.DEBUG}),
        ("_LOG", "on", {"log_level": logging.INFO}),
        ("_DISABLE", " AutoAWQ.Device-Guard , auto-gptq.*,", {"disabled": {IDS[0], IDS[2]}}),
        ("_DISABLE", "*", {"disabled": set(IDS)}),
        ("_FORCE", "*.fast-kernel", {"forced": {IDS[1], IDS[2]}}),
    ],
)
def test_valid_values_are_read_silently(monkeypatch, recwarn, variable, value, change):
    monkeypatch.setenv(f"COMPAT_PATCHES{variable}", value)
    assert read_settings(IDS) == DEFAULTS._replace(**change)
    assert not recwarn


@pytest.mark.parametrize(
    ("variable", "value", "nearest"),
    [
        ("COMPAT_PATCHES", "flase", "false"),
        ("COMPAT_PATCHES_STRICT", "ture", "true"),
        ("COMPAT_PATCHES_KERNELS", "trition", "triton"),
        ("COMPAT_PATCHES_LOG", "inf", "info"),
        ("COMPAT_PATCHES_DISABLE", "autoawq.device_gaurd", IDS[0]),
        ("COMPAT_PATCHES_FORCE", "auto_gptq.*", IDS[2]),
    ],
)
def test_a_typo_gets_one_warning_with_the_nearest_value(monkeypatch, recwarn, variable, value, nearest):
    monkeypatch.setenv(variable, value)
    assert read_settings(IDS) == read_settings(IDS) == DEFAULTS
    (text,) = [str(warning.message) for warning in recwarn]
    assert variable in text and value in text and text.endswith(nearest)


@pytest.mark.filterwarnings("error")
def test_a_typo_neither_raises_nor_hides_its_neighbours(monkeypatch, capsys):
    monkeypatch.setenv("COMPAT_PATCHES_DISABLE", f"[,{IDS[1]}")
    assert read_settings(IDS).disabled == {IDS[1]}
    assert "matches no patch" in capsys.readouterr().err


def test_apply_reads_the_variables_again(world, monkeypatch):
    world.declare({"toy.core": wrapping("run")})
    world.declare({"toy.core": wrapping("run", mark="other")}, id="toy.other")
    core = import_module("toy.core")
    for variable, value, result, state in (
        ("COMPAT_PATCHES", "0", [1], "disabled"),
        ("COMPAT_PATCHES", "1", [1, "patched", "other"], "applied"),
        ("COMPAT_PATCHES_DISABLE", "toy.fix", [1, "other"], "disabled"),
        ("COMPAT_PATCHES_FORCE", "toy.fix", [1, "other"], "disabled"),
    ):
        monkeypatch.setenv(variable, value)
        world.apply()
        assert (core.run(1), world.status().state) == (result, state)


def test_a_fix_is_told_the_choice_of_kernels(world, monkeypatch):
    monkeypatch.setenv("COMPAT_PATCHES_KERNELS", "torch")
    world.declare({"toy.core": lambda module, editor: wrapping("run", mark=editor.kernels)(module, editor)})
    world.apply()
    assert import_module("toy.core").run(1) == [1, "torch"]


def test_the_log_has_one_line_for_each_decision_while_it_is_on(world, monkeypatch, capsys):
    monkeypatch.setenv("COMPAT_PATCHES_LOG", "info")
    world.declare({"toy.core": wrapping("run"), "toy.extra": wrapping("run")})
    world.apply()
    import_module("toy.core")
    import_module("toy.extra")
    assert capsys.readouterr() == ("", "compat_patches: toy.fix: applied (toy 1.5)\n")
    monkeypatch.delenv("COMPAT_PATCHES_LOG")
    world.apply()
    assert capsys.readouterr() == ("", "")
