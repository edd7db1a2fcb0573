import math

import pytest

from compat_patches.decoding import payoff
from tests.conftest import GPUS

from .runs import load
from .tape import stand_in_for_graphs


@pytest.fixture(autouse=True, scope="module")
def on_triton(patches_for_the_file):
    patches_for_the_file(COMPAT_PATCHES_KERNELS="triton")


@pytest.fixture(autouse=True)
def graphs(patches, monkeypatch):
    monkeypatch.setattr(payoff, "BREAK_EVEN", 1)  # the tests' texts are short
    monkeypatch.setattr(payoff, "PROMPT_PATIENCE", math.inf)
    if not GPUS:
        stand_in_for_graphs(monkeypatch)


@pytest.fixture
def prompts_at_once(graphs, monkeypatch):
    monkeypatch.setattr(payoff, "PROMPT_PATIENCE", 0)
    monkeypatch.setattr(payoff, "_PROMPT_SAVING", 1)


@pytest.fixture(params=["fused", "general"])
def route(request, patches):
    if request.param == "general":
        patches(COMPAT_PATCHES_DISABLE="transformers.fused-decoding")
    return request.param


@pytest.fixture
def model(tmp_path):
    return load(tmp_path)
