import functools
import gc
import importlib.metadata
import importlib.util
import os

import pytest
import torch

from tests import bystanders
from tests.environments import Environment, build, copy_project
from tests.processes import ROOT

GPU_MARKS = {"gpu": 1, "two_gpus": 2}  # and how many each needs
# The tests here need no mark: they run on a GPU if there is one.
GPU_PLACES = (
    *("bitsandbytes", "formats", "generation", "kernels", "layers", "loading"),
    *(f"patches/test_{name}.py" for name in ("awq_kernel", "gptq_kernel", "hqq_kernel", "composition")),
)
GPUS = torch.cuda.device_count()
if not GPUS:
    # Triton reads this as it defines a kernel. Tests that need the compiler use a fresh process.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    if importlib.util.find_spec("triton"):
        interpreter = importlib.import_module("tests.interpreter")
        interpreter.speed_up()
        interpreter.use_boolean_masks()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the first case of each test that is not marked slow")
    parser.addoption("--gpu-subjects", action="store_true", help="only the tests whose subject is a GPU")


def pytest_sessionstart():
    """`scripts/test` names its stack. A library that is missing from it would only show as skipped tests."""
    if stack := os.environ.get("TEST_STACK"):
        lines = (ROOT / f"version_matrix/stacks/{stack}.txt").read_text().splitlines()
        for package, pinned in (line.split("==") for line in lines if "==" in line):
            if (found := installed_version(package) or "none").partition("+")[0] != pinned:
                pytest.exit(f"The stack {stack} should have {package} {pinned}, and has {found}.", 1)


def installed_version(package):
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def has_gpu_as_subject(item):
    is_marked = any(map(item.get_closest_marker, GPU_MARKS))
    return is_marked or any(item.path.is_relative_to(ROOT / "tests" / place) for place in GPU_PLACES)


def keep_only(kept, config, items):
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu_subjects"):
        keep_only(set(filter(has_gpu_as_subject, items)), config, items)
    for item in items:
        for marker, needed in GPU_MARKS.items():
            if item.get_closest_marker(marker) and needed > GPUS:
                item.add_marker(pytest.mark.skip(reason=f"needs {needed} NVIDIA GPU(s)"))
    slow = [item for item in items if item.get_closest_marker("slow")]
    if config.getoption("quick"):
        first_cases = {(item.path, item.originalname): item for item in reversed(items)}
        keep_only(set(first_cases.values()).difference(slow), config, items)
    else:  # the short files go last, so that the workers end together
        long_files = {item.path for item in slow}
        items.sort(key=lambda item: item.path not in long_files)


@pytest.fixture(autouse=True, scope="session")
def short_search_for_aliases():
    with bystanders.left_unsearched():
        yield


@pytest.fixture(autouse=True, scope="module")
def libraries_out_of_the_collectors_sight():
    """Else each `apply()` and `gc.collect()` visits a million objects that the imports made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """Where the Triton kernels run: on a GPU if there is one, else in the interpreter."""
    return "cuda" if GPUS else "cpu"


def apply_with(monkeypatch, **variables):
    import compat_patches

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    compat_patches.apply()


@pytest.fixture
def patches(monkeypatch):
    """Call it with COMPAT_PATCHES* variables to re-apply the patches under them, for this test only."""
    apply_with(monkeypatch)
    yield functools.partial(apply_with, monkeypatch)
    monkeypatch.undo()
    apply_with(monkeypatch)


@pytest.fixture(scope="module")
def patches_for_the_file():
    """Like `patches`, once for a file, since a change of the variables takes longer than many a test."""
    with pytest.MonkeyPatch.context() as variables:
        yield functools.partial(apply_with, variables)
    apply_with(variables)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build("wheel", copy_project(tmp_path_factory.mktemp("project")))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """An environment with our wheel, and no torch."""
    environment = Environment(tmp_path_factory.mktemp("environment"))
    environment.install(wheel)
    return environment
