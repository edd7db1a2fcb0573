import pytest

from compat_patches import kernels
from compat_patches.formats import affine, fingerprint
from compat_patches.kernels import cpu
from compat_patches.kernels.device import gpu_info
from compat_patches.layers import snapshot

from .cases import CASES, PLACES, Case


def forget_back_ends():
    for cached in (gpu_info, kernels.choose_kernel, cpu.layout_for):
        cached.cache_clear()


@pytest.fixture
def without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    forget_back_ends()
    yield
    forget_back_ends()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A CPU's tensors are then watched as a GPU's are: by marking their memory, and not by reading it each time."""
    for module in (affine, fingerprint, snapshot):
        monkeypatch.setattr(module, "is_slow_to_read", lambda tensor: True)


@pytest.fixture(params=CASES, ids="-".join)
def case(request, device, monkeypatch):
    kind, place = request.param
    if place == "triton":
        request.getfixturevalue("as_on_a_gpu")
    else:
        request.getfixturevalue("without_the_interpreter")
        monkeypatch.setattr(cpu, "_LARGEST_LEFT_ALONE", 0)
    return Case(kind, device if place == "triton" else "cpu", PLACES[place])
