import pytest

from compat_patches import kernels
from compat_patches.engine import messages
from compat_patches.engine.settings import active
from compat_patches.kernels import triton
from compat_patches.kernels.triton.matmul.plan import plan_for
from compat_patches.kernels.triton.ops.activation import gated_activation
from compat_patches.kernels.triton.ops.gather import gather_for
from compat_patches.kernels.triton.runtime import failures
from compat_patches.kernels.triton.runtime.launcher import device_for


@pytest.fixture(params=["triton", "torch"])
def back_end(request, monkeypatch):
    monkeypatch.setattr(active, "kernels", request.param)
    return request.param


def forget_kernels():
    """As in a new process."""
    caches = (kernels.choose_kernel, triton._moe_kernel, triton.build_failure, plan_for, gated_activation, gather_for)
    for cache in (*caches, triton._obstacle_in_weight, device_for):
        cache.cache_clear()
    for table in (triton._failures, failures.recorded, messages._warned):
        table.clear()


@pytest.fixture
def fresh_kernels():
    """For a test that changes how kernels are chosen, or spoils one."""
    forget_kernels()
    yield
    forget_kernels()
