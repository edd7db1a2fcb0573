import pytest

from compat_patches.kernels import dispatch


@pytest.fixture(params=["triton", "twin"])
def back_end(request):
    dispatch.allow_triton(request.param == "triton")
    yield request.param
    dispatch.allow_triton(True)
