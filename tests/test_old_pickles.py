"""What release 0.1.0 pickled still opens."""

import importlib

import pytest

from compat_patches.old_names import MOVED
from tests.processes import run_python

# Nothing imports the package but the pickle.
OPEN_AND_RUN = """
import torch
stored = torch.load("tests/data/pickled-by-0.1.0.pt", weights_only=False)
for module, inputs, want in stored["calls"]:
    torch.testing.assert_close(module(*inputs), want)
print(len(stored["calls"]), stored["settings"].method)
"""


@pytest.mark.slow
@pytest.mark.parametrize("enabled", ["1", "0"])
def test_each_class_opens_and_computes_what_it_did(enabled):
    assert run_python("-c", OPEN_AND_RUN, COMPAT_PATCHES=enabled).stdout.split() == ["7", "gptq"]


def test_every_old_name_leads_to_a_class():
    for module, names in MOVED.items():
        assert all(isinstance(getattr(importlib.import_module(module), name), type) for name in names)
        assert not hasattr(importlib.import_module(module), "anything_else")
