"""A registry of its own for each test, with made-up patches for a made-up library."""

import importlib
import os
import sys
import textwrap
from types import ModuleType

import pytest

from compat_patches.engine import messages, versions
from compat_patches.engine.registry import Registry
from compat_patches.record import Patch

CORE = """
def run(x):
    "Returns its path through the wrappers."
    return [x]

class Layer:
    def forward(self, x):
        return [x]

    @staticmethod
    def static(x):
        return [x]

    @classmethod
    def build(cls, x):
        return [cls.__name__, x]

class Child(Layer):
    pass
"""


def adding(mark):
    return lambda original: lambda *args, **kwargs: [*original(*args, **kwargs), mark]


def wrapping(*paths, mark="patched"):
    def fix(module, editor):
        for path in paths:
            editor.wrap(path, adding(mark))

    return fix


class World:
    def __init__(self, folder):
        self._folder, self._declared, self.ranges, self.registry = folder, [], {}, None
        self._fixes = sys.modules["toy_patches.fixes"] = ModuleType("toy_patches.fixes")
        self.write("toy.__init__", "__version__ = '1.5'")
        self.write("toy.core", CORE)
        self.write("toy.extra", CORE)
        self.write("toy_patches.__init__", "")

    def write(self, module, source):
        path = self._folder.joinpath(*module.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    def declare(self, fixes, id="toy.fix", **affected):
        names = {pattern: f"fix_{len(self._declared)}_{number}" for number, pattern in enumerate(fixes)}
        vars(self._fixes).update({names[pattern]: fix for pattern, fix in fixes.items()})
        patch = Patch(id, "symptom", "cause", "link", {pattern: f"fixes:{name}" for pattern, name in names.items()})
        self._declared.append((patch, "toy_patches"))
        self.ranges[id] = versions.Range(**{"package": "toy", **affected})

    def apply(self, model=None):
        self.registry = self.registry or Registry(self._declared)
        self.registry.apply(model)

    def status(self, id="toy.fix"):
        return next(status for status in self.registry.status() if status.id == id)


@pytest.fixture(autouse=True)
def no_settings_or_past_warnings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("COMPAT_PATCHES")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(messages, "_warned", set())


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setitem(versions.PACKAGES, "toy", ("toy",))
    real_ranges = versions.ranges()
    monkeypatch.setattr(versions, "ranges", lambda: {**real_ranges, **world.ranges})
    yield world
    messages.set_log_level(None)
    versions._distributed_version.cache_clear()
    for name in [name for name in sys.modules if name.startswith("toy")]:
        del sys.modules[name]
