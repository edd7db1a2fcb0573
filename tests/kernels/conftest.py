import pytest

from compat_patches import kernels
from compat_patches.engine.settings import active


@pytest.fixture(params=["triton", "torch"])
def back_end(request, monkeypatch):
    monkeypatch.setattr(active, "kernels", request.param)
    return request.param


@pytest.fixture
def fresh_kernels():
    """For a test that changes how kernels are chosen."""
    kernels.choose_kernel.cache_clear()
    yield
    kernels.choose_kernel.cache_clear()
