"""Each kind of file gets the replayed steps, merged projections and the grouped kernel."""

import pytest

from compat_patches.kernels.triton.matmul.merged import MergedLinear
from tests import writers
from tests.conftest import GPUS
from tests.loading.checkpoints import make_with

from .runs import STEPS, check_fast

# A writer, a family, and how many of q/k/v and gate/up take one launch.
CASES = {
    "compressed-tensors": (writers.compressed_tensors(), "llama", 2),
    "act-order": (writers.compressed_tensors(act_order=True), "llama", 2),
    "auto-round-mixed": (writers.auto_round(eight_bits="v_proj"), "llama", 1),
    "hqq": (writers.hqq(), "llama", 2),
    "hqq-axis-0": (writers.hqq(axis=0), "llama", 0),
    "fp8": (writers.fp8((64, 64)), "llama", 2),
    "nvfp4-mixtral": (writers.modelopt_nvfp4(), "mixtral", 1),
    "mixtral-with-experts-of-8-bits": (writers.compressed_tensors(eight_bits="1.w1"), "mixtral", 1),
}


@pytest.mark.parametrize("case", CASES)
def test_generate_replays_and_merges(case, tmp_path, monkeypatch):
    writer, family, merges = CASES[case]
    model, merged, call = make_with(writer, tmp_path, family, num_hidden_layers=1).load(), set(), MergedLinear.__call__
    monkeypatch.setattr(MergedLinear, "__call__", lambda self, x: merged.add(self) or call(self, x))
    check_fast(model if GPUS else model._apply(lambda tensor: tensor.clone()), steps=STEPS if GPUS else 3)
    assert len(merged) == merges
