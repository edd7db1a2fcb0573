import pytest
import torch

import compat_patches

from .checkpoints import make


@pytest.fixture(autouse=True, scope="module")
def patched():
    """Once for a file, since applying takes longer than most of these tests."""
    with pytest.MonkeyPatch.context() as variables:
        if not torch.cuda.is_available():
            variables.setenv("COMPAT_PATCHES_KERNELS", "torch")  # the interpreter takes minutes for a model
        compat_patches.apply()
        yield
    compat_patches.apply()


@pytest.fixture(params=["awq", "gptq"])
def method(request):
    return request.param


@pytest.fixture
def checkpoint(tmp_path, method):
    return make(tmp_path / "model", method)
