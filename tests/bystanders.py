"""Spares the engine's search for aliases the packages that have none. The tests re-apply hundreds of times."""

import sys
from unittest import mock

# None of these imports a patched function. They hold most names.
_PACKAGES = {"torch", "torchgen", "sympy", "mpmath", "numpy", "pandas", "pyarrow", "networkx", "hypothesis", "_pytest"}
_PACKAGES |= {"huggingface_hub", "aiohttp", "datasets", "filelock", "fsspec", "jinja2", "kernels", "rich", "yaml"}
_PACKAGES |= {"httpx", "httpx2", "httpcore", "httpcore2", "pydantic", *getattr(sys, "stdlib_module_names", ())}
_EXCEPT = ("torch.nn.modules.module", "torch.distributed.fsdp", "torch.distributed._composable")


class _Sys:
    """What `references.py` sees of `sys`."""

    def __init__(self):
        self._names, self._searched = [], []

    @property
    def modules(self):
        if (names := list(sys.modules)) != self._names:
            self._names = names
            self._searched = [n for n in names if n.partition(".")[0] not in _PACKAGES or n.startswith(_EXCEPT)]
        return {name: sys.modules.get(name) for name in self._searched}


def left_unsearched():
    return mock.patch("compat_patches.engine.references.sys", _Sys())
