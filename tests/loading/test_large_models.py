"""What keeps the load of tens of thousands of tensors quick, and its memory tight."""

import cProfile
import pstats

import torch

from compat_patches.checkpoints.fill import copy_together

from .checkpoints import DEVICE, make


def test_the_work_grows_in_proportion_to_the_experts(tmp_path):
    def calls(experts):
        sizes = {"num_experts": experts, "num_hidden_layers": 1, "hidden_size": 32, "moe_intermediate_size": 32}
        checkpoint, profile = make(tmp_path / str(experts), "awq", "qwen2_moe", **sizes), cProfile.Profile()
        profile.runcall(checkpoint.load)
        return pstats.Stats(profile).total_calls

    _, few, more, most = map(calls, (2, 3, 23, 43))  # the first load imports
    assert most - more < 1.1 * (more - few)


def test_tensors_share_one_allocation_but_no_storage():
    sources = [torch.randint(99, (3, 5), dtype=torch.int32), torch.randn(7, 2).half().T, torch.tensor(4)]
    copies = copy_together(sources, torch.device(DEVICE))
    torch.testing.assert_close([copy.cpu() for copy in copies], sources, rtol=0, atol=0)
    assert [copy.data_ptr() - copies[0].data_ptr() for copy in copies] == [0, 256, 512]
    assert all(copy.is_contiguous() and copy.untyped_storage().nbytes() == copy.nbytes for copy in copies)
