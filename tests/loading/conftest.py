import pytest
import torch

from .checkpoints import make


@pytest.fixture(autouse=True)
def patched(patches):
    if not torch.cuda.is_available():
        patches(COMPAT_PATCHES_KERNELS="torch")  # the interpreter takes minutes for a model


@pytest.fixture(params=["awq", "gptq"])
def method(request):
    return request.param


@pytest.fixture
def checkpoint(tmp_path, method):
    return make(tmp_path / "model", method)
