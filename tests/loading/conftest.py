import pytest
import torch

from .checkpoints import make


@pytest.fixture(autouse=True, scope="module")
def patched(patches_for_the_file):
    """The interpreter takes minutes for a model."""
    patches_for_the_file(**{} if torch.cuda.is_available() else {"COMPAT_PATCHES_KERNELS": "torch"})


@pytest.fixture(params=["awq", "gptq"])
def method(request):
    return request.param


@pytest.fixture
def checkpoint(tmp_path, method):
    return make(tmp_path / "model", method)
