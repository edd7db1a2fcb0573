"""The formulas that choose a launch."""

import itertools

import pytest

from compat_patches.kernels.cards import Card
from compat_patches.kernels.layouts import Layout, ceil_div
from compat_patches.kernels.tiles import column_tiles, fused_tiles
from compat_patches.kernels.tiling import choose_tiling

H100, RTX_4090, T4 = Card((9, 0), 132, (3, 6)), Card((8, 9), 128, (3, 6)), Card((7, 5), 40, (3, 1))


def tiling(k, n, rows, card=H100, format="awq", act_order=False):
    layout = Layout(format, 4, k, n, 32)
    return layout, choose_tiling(layout, fused_tiles(layout, act_order, card), rows, card)


@pytest.mark.parametrize("card", [H100, RTX_4090, T4])
@pytest.mark.parametrize(("format", "act_order"), [("awq", False), ("gptq", False), ("gptq", True), ("hqq", False)])
def test_no_split_is_empty_and_the_partial_sums_are_smaller_than_the_dense_weight(format, act_order, card):
    """The kernel tells the compiler that its loop runs at least once."""
    sizes = (32, 128, 288, 896, 4096, 28672)
    for k, n, rows in itertools.product(sizes, sizes, (1, 2, 16, 32, 33, 64, 100, 256, 768)):
        _, chosen = tiling(k, n, rows, card, format, act_order)
        if chosen is not None:
            tile, splits = chosen
            assert 1 <= splits <= ceil_div(k, tile.depth)
            assert splits == 1 or splits * rows * n * 4 < k * n * 2


@pytest.mark.parametrize(("k", "n"), [(4096, 1024), (2048, 2048), (4096, 4096), (4096, 14336)])
def test_a_prompt_keeps_most_of_the_card_busy_however_small_the_layer(k, n):
    layout, (tile, splits) = tiling(k, n, 128)
    assert ceil_div(128, tile.rows) * column_tiles(layout, tile) * splits > 0.8 * H100.multiprocessors


def test_a_small_layer_is_expanded_at_fewer_rows_than_a_large_one():
    assert tiling(4096, 1024, 512)[1] is None
    assert tiling(4096, 14336, 512)[1] is not None
    assert tiling(4096, 14336, 2048)[1] is None
