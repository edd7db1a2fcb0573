import gc
import tempfile

import pytest

from compat_patches.engine.settings import active

from .libraries import Awq, Gptq


@pytest.fixture
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(active, "kernels", "torch")  # the interpreter adds nothing here but time
    monkeypatch.setattr(gc, "collect", lambda: 0)  # AutoAWQ calls it at every step
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture(scope="module")
def on_plain_torch(patches_for_the_file):
    patches_for_the_file(COMPAT_PATCHES_KERNELS="torch")


@pytest.fixture(params=[Awq, Gptq], ids=lambda library: library.name)
def library(request, on_plain_torch, patches, quick):
    return request.param()
