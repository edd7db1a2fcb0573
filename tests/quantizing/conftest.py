import gc
import tempfile

import pytest

from .libraries import Awq, Gptq


@pytest.fixture
def quick(patches, monkeypatch, tmp_path):
    monkeypatch.setenv("COMPAT_PATCHES_KERNELS", "torch")  # the interpreter adds nothing here but time
    monkeypatch.setattr(gc, "collect", lambda: 0)  # AutoAWQ calls it at every step
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    patches()


@pytest.fixture(params=[Awq, Gptq], ids=lambda library: library.name)
def library(request, quick):
    return request.param()
