import functools

import pytest

from tests.patches.libraries import upstream

from .twins import write_twins


@pytest.fixture(autouse=True, scope="module")
def on_plain_torch(patches_for_the_file):
    """The interpreter takes minutes for a model."""
    patches_for_the_file(COMPAT_PATCHES_KERNELS="torch")


@pytest.fixture
def peft():
    return upstream("peft")


@pytest.fixture(scope="session")
def twins(tmp_path_factory):
    """Takes the arguments of `write_twins`, and writes each pair once."""
    return functools.cache(lambda *args, **kwargs: write_twins(tmp_path_factory.mktemp("twins"), *args, **kwargs))
