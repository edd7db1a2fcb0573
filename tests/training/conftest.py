import functools

import pytest

import compat_patches
from tests.patches.libraries import upstream

from .twins import write_twins


@pytest.fixture(autouse=True, scope="module")
def on_plain_torch():
    """The interpreter takes minutes for a model."""
    with pytest.MonkeyPatch.context() as variables:
        variables.setenv("COMPAT_PATCHES_KERNELS", "torch")
        compat_patches.apply()
        yield
    compat_patches.apply()


@pytest.fixture
def peft():
    return upstream("peft")


@pytest.fixture(scope="session")
def twins(tmp_path_factory):
    """Takes the arguments of `write_twins`, and writes each pair once."""
    return functools.cache(lambda *args, **kwargs: write_twins(tmp_path_factory.mktemp("twins"), *args, **kwargs))
