"""The formulas that choose a launch."""

import itertools

import pytest

from compat_patches.formats import FORMATS
from compat_patches.formats.bit_fields import ceil_div
from compat_patches.kernels.device import GpuInfo
from compat_patches.kernels.triton.matmul.heuristics import choose_launch
from compat_patches.kernels.triton.matmul.tiles import tiling_of

H100, RTX_4090, T4 = GpuInfo((9, 0), 132, (3, 6)), GpuInfo((8, 9), 128, (3, 6)), GpuInfo((7, 5), 40, (3, 1))


def tiling(k, n, rows, card=H100, format="awq", act_order=False):
    layout = FORMATS[format](4, k, n, 32, *[1] * (format == "gptq"))
    return layout, choose_launch(layout, tiling_of(layout).tiles(act_order, card), rows, card)


@pytest.mark.parametrize("card", [H100, RTX_4090, T4])
@pytest.mark.parametrize(("format", "act_order"), [("awq", False), ("gptq", False), ("gptq", True), ("hqq", False)])
def test_no_split_is_empty_and_the_partial_sums_are_smaller_than_the_dense_weight(format, act_order, card):
    """The kernel tells the compiler that its loop runs at least once."""
    sizes = (32, 128, 288, 896, 4096, 28672)
    for k, n, rows in itertools.product(sizes, sizes, (1, 2, 16, 32, 33, 64, 100, 256, 768)):
        _, chosen = tiling(k, n, rows, card, format, act_order)
        if chosen is not None:
            tile, splits = chosen
            assert 1 <= splits <= ceil_div(k, tile.block_k)
            assert splits == 1 or splits * rows * n * 4 < k * n * 2


@pytest.mark.parametrize(("k", "n"), [(4096, 1024), (2048, 2048), (4096, 4096), (4096, 14336)])
def test_a_prompt_keeps_most_of_the_card_busy_however_small_the_layer(k, n):
    layout, (tile, splits) = tiling(k, n, 128)
    assert ceil_div(128, tile.block_m) * tiling_of(layout).column_tiles(tile) * splits > 0.8 * H100.multiprocessors


def test_an_old_triton_keeps_32_rows_in_the_kernel_and_ampere_no_more_than_128():
    """Otherwise AutoAWQ's own kernel, or expanding the weight, would be the faster."""
    assert tiling(4096, 14336, 32, H100._replace(triton=(3, 2)))[1][0].block_m == 32
    assert tiling(4096, 14336, 128, RTX_4090)[1] is not None
    assert tiling(4096, 14336, 129, RTX_4090)[1] is None


def test_a_small_layer_is_expanded_at_fewer_rows_than_a_large_one():
    assert tiling(4096, 1024, 512)[1] is None
    assert tiling(4096, 14336, 512)[1] is not None
    assert tiling(4096, 14336, 2048)[1] is None
