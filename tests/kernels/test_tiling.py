"""The formulas that choose a launch."""

import itertools

import pytest
import torch

from compat_patches.formats import FORMATS
from compat_patches.formats.bit_fields import ceil_div
from compat_patches.kernels import WeightSpec
from compat_patches.kernels.device import GpuInfo
from compat_patches.kernels.triton.matmul.heuristics import choose_launch
from compat_patches.kernels.triton.matmul.product import Product, Weights

H100, RTX_4090, T4 = GpuInfo((9, 0), 132, (3, 6)), GpuInfo((8, 9), 128, (3, 6)), GpuInfo((7, 5), 40, (3, 1))


def product_of(k, n, card=H100, format="awq", act_order=False, group_size=32):
    layout = FORMATS[format](4, k, n, group_size, *[1] * (format == "gptq"))
    dtypes = (torch.int32, torch.float16, torch.int32, torch.int32, torch.float16)
    return Product((WeightSpec(layout, act_order, False, dtypes, None),), torch.float16, Weights.ONE, card)


def tiling(k, n, rows, *kind):
    product = product_of(k, n, *kind)
    return product, choose_launch(product, product.tiles(), rows)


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
    product, (tile, splits) = tiling(k, n, 128)
    assert product.count_tiles(tile, 128) * splits > 0.8 * H100.multiprocessors


def test_an_old_triton_keeps_32_rows_in_the_kernel_and_ampere_no_more_than_128():
    """Otherwise AutoAWQ's own kernel, or dequantizing the weight, would be the faster."""
    assert tiling(4096, 14336, 32, H100._replace(triton=(3, 2)))[1][0].block_m == 32
    assert tiling(4096, 14336, 128, RTX_4090)[1] is not None
    assert tiling(4096, 14336, 129, RTX_4090)[1] is None


def test_a_small_layer_is_dequantized_at_fewer_rows_than_a_large_one():
    assert tiling(4096, 1024, 512)[1] is None
    assert tiling(4096, 14336, 512)[1] is not None
    assert tiling(4096, 14336, 2048)[1] is None
