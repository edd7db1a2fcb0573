"""What releases 0.1.0 and 0.2.0 pickled still opens."""

import importlib
import pickle

import pytest
import torch

from compat_patches.old_names import MOVED
from tests.layers.stored import assert_holds
from tests.oracle import relative_error
from tests.processes import ROOT, run_python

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


def test_the_layers_of_0_2_0_have_their_checkpoints_tensors_and_take_writes():
    """Repacked, sorted and both, as offloading leaves one, a router, and three that ran on the CPU's int4 operator."""
    calls = torch.load(ROOT / "tests/data/pickled-by-0.2.0.pt", weights_only=False)
    assert len(calls) == 9
    for module, x, want, state in calls:
        for each in (module, pickle.loads(pickle.dumps(module))):
            assert_holds(dict(each.named_buffers()), state)
            assert relative_error(each(x), want) < 1e-2
        next(tensor for name, tensor in module.state_dict().items() if "scale" in name).zero_()
        assert not module.weight.any()


def test_every_old_name_leads_to_a_class():
    for module, names in MOVED.items():
        assert all(callable(getattr(importlib.import_module(module), name)) for name in names)
        assert not hasattr(importlib.import_module(module), "anything_else")
