"""The formats that are stored row by row, in plain torch, against the oracle."""

import functools

import pytest
import torch

from compat_patches.formats import INPUTS, OUTPUTS
from compat_patches.kernels.blockwise import multiply_in_blocks
from tests.oracle import TOLERANCE, relative_error
from tests.row_oracle import KINDS, mxfp4, random_rows


@pytest.mark.parametrize("kind", [*KINDS, functools.partial(mxfp4, scale_bytes=range(255))])
def test_every_code_and_scale_has_its_value(kind, device):
    weight, dense = random_rows(kind, 160, 200, device)  # blocks end short, and bitsandbytes' cross the rows
    weight.check()
    torch.testing.assert_close(weight.dequantize(torch.float64), dense, rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", ["fp8-block", "nf4-nested"])
def test_the_cpu_multiplies_a_block_at_a_time(kind):
    (weight, dense), x = random_rows(kind, 1056, 600), torch.randn(3, 1056)
    assert relative_error(multiply_in_blocks(x, weight), x.double() @ dense) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("kind", ["fp8-block", "fp8-channel", "fp8-tensor", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("axis", [INPUTS, OUTPUTS])
def test_slices_hold_their_part_of_the_weight(kind, axis):
    weight, dense = random_rows(kind, 256, 256)
    parts = [weight.slice(axis, start, start + 128)[0].dequantize(torch.float64) for start in (0, 128)]
    torch.testing.assert_close(torch.cat(parts, axis), dense, rtol=1e-12, atol=0)


def test_a_cut_through_a_block_is_refused():
    with pytest.raises(ValueError, match="scales can be cut only at multiples of 128 outputs"):
        random_rows("fp8-block", 256, 256)[0].slice(OUTPUTS, 0, 64)
