"""Runs, on a Hopper GPU, the code that an older one would get: `pytest -p tests.older_card --as-card 75`.

Triton generates that GPU's instructions, and ptxas assembles them for this one. So the kernels and their tiles are the
older GPU's, and the memory system and the timings are not. Processes that a test starts are not affected.
"""

import torch


def pretend_to_be(sm):
    """For Triton 3.3 and later."""
    import triton
    from triton.backends.compiler import GPUTarget

    backend, get_properties = triton.backends.backends["nvidia"].compiler, torch.cuda.get_device_properties
    assemble, cache_key = backend.make_cubin, backend.hash

    class Properties:
        major, minor = divmod(sm, 10)

        def __init__(self, device=None):
            self._real = get_properties(device)

        def __getattr__(self, name):
            return getattr(self._real, name)

    def make_cubin(self, ptx, metadata, options, capability):
        assert f".target sm_{sm}" in ptx
        return assemble(self, ptx, metadata, options, 90)

    torch.zeros(1, device="cuda")  # torch checks the real GPU as it starts
    type(triton.runtime.driver.active).get_current_target = lambda self: GPUTarget("cuda", sm, 32)
    backend.make_cubin, torch.cuda.get_device_properties = make_cubin, Properties
    backend.hash = lambda self: f"{cache_key(self)}-on-hopper"  # these binaries would not run on the older GPU


def pytest_addoption(parser):
    parser.addoption("--as-card", type=int, metavar="SM", help="a compute capability, such as 75 for a T4")


def pytest_configure(config):
    if sm := config.getoption("--as-card"):
        pretend_to_be(sm)
