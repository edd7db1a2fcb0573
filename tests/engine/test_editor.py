import gc
import inspect
import pickle
from importlib import import_module

import pytest
import torch

from .conftest import adding, wrapping

PATCHED = [1, "patched"]
NETWORK = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return [x]"


def test_a_wrapper_is_a_plain_function_that_looks_like_the_original(world):
    world.declare({"toy.core": wrapping("run")})
    world.apply()
    run = import_module("toy.core").run
    assert run(1) == PATCHED
    assert type(run) is type(adding)
    assert (run.__name__, run.__doc__, str(inspect.signature(run))) == ("run", run.__wrapped__.__doc__, "(x)")
    assert pickle.loads(pickle.dumps(run)) is run


def test_methods_keep_their_kind_and_come_back_identical(world):
    core = import_module("toy.core")
    before, layer = dict(vars(core.Layer)), core.Child()
    world.declare({"toy.core": wrapping("Layer.forward", "Layer.static", "Layer.build")})
    world.apply()
    world.apply()
    assert layer.forward(1) == layer.static(1) == core.Layer.static(1) == PATCHED
    assert core.Child.build(1) == ["Child", *PATCHED]
    world.registry.undo()
    assert dict(vars(core.Layer)) == before


def test_an_inherited_method_changes_for_the_subclass_only(world):
    world.declare({"toy.core": wrapping("Child.build")})
    world.apply()
    core = import_module("toy.core")
    assert (core.Child.build(1), core.Layer.build(1)) == (["Child", *PATCHED], ["Layer", 1])
    world.registry.undo()
    assert "build" not in vars(core.Child)


@pytest.mark.parametrize("user_first", [True, False])
def test_aliases_follow_apply_and_undo(world, user_first):
    world.write("toy_user", "from toy.core import run as renamed")
    world.declare({"toy.core": wrapping("run")})
    world.declare({"toy.core": wrapping("run", mark="outer")}, id="toy.outer")
    if user_first:
        import_module("toy_user")
    world.apply()
    user = import_module("toy_user")
    assert user.renamed(1) == [*PATCHED, "outer"]
    world.registry.undo()
    assert user.renamed is import_module("toy.core").run and user.renamed(1) == [1]


def test_undo_leaves_someone_elses_replacement(world):
    world.declare({"toy.core": wrapping("run")})
    world.apply()
    core = import_module("toy.core")
    core.run = len
    world.registry.undo()
    assert core.run is len


@pytest.mark.parametrize("hidden", [False, True])
def test_accelerates_saved_forward_follows_apply_and_undo(world, hidden):
    hooks = pytest.importorskip("accelerate.hooks")
    world.write("toy.net", NETWORK)
    world.declare({"toy.net": wrapping("Net.forward")})
    hooked, unhooked = (hooks.add_hook_to_module(import_module("toy.net").Net(), hooks.ModelHook()) for _ in range(2))
    hooks.remove_hook_from_module(unhooked)
    if hidden:
        gc.freeze()
    world.apply(torch.nn.Sequential(hooked, unhooked) if hidden else None)
    assert hooked(1) == unhooked(1) == PATCHED
    if hidden:
        gc.unfreeze()
    world.registry.undo()
    assert hooked(1) == unhooked(1) == [1]


def test_an_instances_own_forward_is_kept(world):
    world.write("toy.net", NETWORK)
    world.declare({"toy.net": wrapping("Net.forward")})
    net = import_module("toy.net").Net()
    net.forward = (lambda self, x: "own").__get__(net)
    world.apply(net)
    assert net(1) == "own"


def test_apply_refuses_what_is_not_a_model(world):
    with pytest.raises(TypeError, match="not a str"):
        world.apply("model")


def test_every_wrapper_of_one_patch_is_installed_and_only_once(world):
    def twice(module, editor):
        editor.wrap("run", adding("first"))
        editor.wrap("run", adding("second"))

    def from_another_module(module, editor):
        editor.of(import_module("toy.core")).wrap("run", adding("third"))

    world.declare({"toy.core": twice, "toy.extra": from_another_module})
    world.apply()
    core, _ = import_module("toy.core"), import_module("toy.extra")
    world.apply()
    assert core.run(1) == [1, "first", "second", "third"]
    world.registry.undo()
    assert core.run(1) == [1]
