"""Every format, width and option against the float64 oracle, in the Triton kernels and in plain torch."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from compat_patches.formats import PackedWeight
from compat_patches.kernels.device import gpu_info
from compat_patches.kernels.triton.matmul import heuristics, plan
from compat_patches.kernels.triton.matmul.product import Product
from compat_patches.kernels.triton.runtime import launcher
from tests.oracle import TOLERANCE, assert_product, random_weight, relative_error

from .calls import expand, linear

BF16 = {"dtype": torch.bfloat16}
CASES = {
    "awq": ("awq", 256, 256, 128, {}),
    "awq-bf16": ("awq", 256, 256, 128, BF16),
    "awq-group-16-ragged": ("awq", 208, 40, 16, {}),
    "awq-group-96": ("awq", 192, 192, 96, {}),
    "awq-odd-group": ("awq", 75, 24, 25, {}),
    "awq-one-group": ("awq", 384, 128, 384, {}),
    "gptq": ("gptq", 256, 256, 128, {}),
    "gptq-symmetric": ("gptq", 256, 256, 128, {"symmetric": True}),
    "gptq-bf16-v2": ("gptq", 256, 128, 128, {"v2": True, **BF16}),
    "gptq-short-last-group": ("gptq", 160, 96, 64, {}),
    "gptq-sizes-not-of-32": ("gptq", 72, 40, 24, {"act_order": True}),
    "gptq-2-bits": ("gptq", 256, 128, 32, {"bits": 2}),
    "gptq-3-bits-ragged": ("gptq", 224, 160, 224, {"bits": 3}),
    "gptq-3-bits-bf16": ("gptq", 256, 128, 128, {"bits": 3, **BF16}),
    "gptq-8-bits": ("gptq", 256, 128, 128, {"bits": 8}),
    "gptq-8-bits-bf16": ("gptq", 256, 128, 64, {"bits": 8, **BF16}),
    "gptq-act-order": ("gptq", 256, 128, 64, {"act_order": True}),
    "gptq-act-order-2-bits-bf16": ("gptq", 128, 128, 32, {"act_order": True, "bits": 2, **BF16}),
    "gptq-act-order-3-bits-ragged": ("gptq", 160, 96, 32, {"act_order": True, "bits": 3}),
    "gptq-act-order-8-bits-v2": ("gptq", 128, 128, 32, {"act_order": True, "bits": 8, "v2": True}),
    "float-zeros": ("float-zeros", 256, 128, 64, {}),
    "float-zeros-3-bits-ragged": ("float-zeros", 72, 40, 8, {"bits": 3}),
    "float-zeros-8-bits-bf16": ("float-zeros", 128, 128, 128, {"bits": 8, **BF16}),
    "hqq": ("hqq", 128, 256, 64, {}),
    "hqq-one-group": ("hqq", 128, 96, 96, {}),
    "hqq-odd-groups-ragged": ("hqq", 100, 42, 6, {}),
    "hqq-3-bits": ("hqq", 128, 256, 64, {"bits": 3}),
    "hqq-3-bits-ragged": ("hqq", 36, 75, 5, {"bits": 3}),
    "hqq-2-bits": ("hqq", 128, 256, 16, {"bits": 2}),
    "hqq-2-bits-bf16-one-group": ("hqq", 64, 40, 40, {"bits": 2, **BF16}),
}


def make(case, device):
    *sizes, options = CASES[case]
    return random_weight(*sizes, device=device, **options)


def inputs(rows, weight):
    return torch.randn(rows, weight.layout[2]).to(weight.scales)


@pytest.fixture
def tiles_by_rows_alone(monkeypatch, fresh_kernels):
    """Layers as small as these would never get the wide tiles."""

    def choose_launch(product, tiles, rows):
        tile = heuristics.choose_tile(tiles, rows, product.gpu)
        return tile and (tile, 2 if rows > 32 and product.shape[0] > tile.block_k else 1)

    monkeypatch.setattr(plan, "choose_launch", choose_launch)
    monkeypatch.setattr(Product, "pipelined_tiles", lambda product: ())  # test_pipelined.py has that kernel


@pytest.mark.parametrize("case", CASES)
def test_product_and_dense_weight(case, back_end, device, monkeypatch, tiles_by_rows_alone):
    if back_end == "triton":
        monkeypatch.delattr(PackedWeight, "dequantize")  # so that a silent fall-back cannot pass
    weight = make(case, device)
    bias = torch.randn(weight.layout[3]).to(weight.scales) * 0.1
    # One count for each tile, and one past them all. The interpreter is too slow for every count in every case.
    every_tile = device == "cuda" or case in ("awq", "gptq", "hqq")
    for rows in (1, 13, 31, 50, 120, 300, 800) if every_tile else (1, 50):
        x = inputs(rows, weight)
        assert_product(linear(x, weight, bias), x, weight, bias)
    dtype = weight.scales.dtype
    assert relative_error(expand(weight, dtype), weight.dense) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("case", "rows"),
    [
        *[(case, 5) for case in ("awq", "awq-odd-group", "gptq", "gptq-act-order-3-bits-ragged", "hqq")],
        *[(case, 1) for case in ("awq-group-96", "gptq-short-last-group", "gptq-3-bits-ragged", "float-zeros")],
    ],
)
def test_the_form_for_old_releases_and_cards(case, rows, device, monkeypatch, fresh_kernels):
    gpu = gpu_info(torch.empty(1, device=device).device)
    if not gpu.unpacks_in_registers:
        pytest.skip("every other test runs that form here")
    monkeypatch.setattr(launcher, "gpu_info", lambda device: gpu._replace(triton=(3, 0)))
    weight = make(case, device)
    x = inputs(rows, weight)
    assert_product(linear(x, weight), x, weight)


@pytest.mark.parametrize("format", ["awq", "gptq", "hqq"])
def test_split_sums_are_right_and_repeatable_whatever_scratch_held(format, device, monkeypatch):
    if format == "hqq" and not gpu_info(torch.empty(1, device=device).device).has_tensor_cores(torch.float16):
        pytest.skip("without tensor cores this format is dequantized, and nothing is split")
    weight = random_weight(format, 2176, 128, 128 if format != "hqq" else 64, device=device)
    x, bias = inputs(2, weight), torch.randn(128).to(weight.scales)
    sizes, results = [], []
    for fill in (0, -1, 1, 0x7FA5C3E1):

        def dirty_scratch(device, like, floats, keep, fill=fill):
            sizes.append(floats)
            return like.new_full((floats,), fill, dtype=torch.int32).view(torch.float32)

        monkeypatch.setattr(launcher.Device, "scratch", dirty_scratch)
        results.append(linear(x, weight, bias))
    assert min(sizes) > 0
    assert_product(results[0], x, weight, bias)
    assert all(torch.equal(result, results[0]) for result in results)


@st.composite
def random_cases(draw):
    format = draw(st.sampled_from(["awq", "gptq", "hqq"]))
    count = st.integers(1, 5)
    if format == "awq":
        group = draw(st.sampled_from([1, 3, 8, 20, 32, 64, 128]))
        return (format, group * draw(count), 8 * draw(st.integers(1, 20)), group), {}
    if format == "gptq":
        options = {"bits": draw(st.sampled_from([2, 3, 4, 8])), "act_order": draw(st.booleans())}
        return (format, 32 * draw(count), 32 * draw(count), draw(st.sampled_from([7, 16, 48, 128]))), options
    group = draw(st.sampled_from([4, 12, 16, 64]))
    return (format, draw(st.integers(8, 130)), group * draw(count), group), {"bits": draw(st.sampled_from([2, 3, 4]))}


@settings(
    max_examples=4 if torch.cuda.is_available() else 30,  # on a GPU, each example compiles
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(case=random_cases(), leading=st.lists(st.integers(1, 3), max_size=3))
def test_random_shapes(case, leading, back_end, device):
    torch.manual_seed(0)
    weight = random_weight(*case[0], device=device, **case[1])
    x = torch.randn(*leading, weight.layout[2]).to(weight.scales)
    assert_product(linear(x, weight), x, weight)


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("given", [torch.float16, torch.bfloat16, torch.float32])
def test_scales_and_input_may_differ_in_type(stored, given, back_end, device, tiles_by_rows_alone):
    weight = random_weight("awq", 128, 128, 128, dtype=stored, device=device)
    for rows in (2, 40):
        x = torch.randn(rows, 128, device=device).to(given)
        assert_product(linear(x, weight), x, weight)


@pytest.mark.parametrize("format", ["float-zeros", "hqq"])
def test_float32_does_not_round_fractional_zeros_to_16_bits(format, back_end, device):
    weight = random_weight(format, 128, 128, 64, dtype=torch.float32, device=device)
    x = inputs(2, weight)
    assert_product(linear(x, weight), x, weight)


def test_bf16_beyond_the_range_of_fp16(back_end, device):
    weight = make("awq-bf16", device)
    x = inputs(2, weight) * 1e5
    assert_product(linear(x, weight), x, weight)


def test_partial_sums_beyond_the_range_of_fp16(back_end, device):
    weight = random_weight("awq", 128, 128, 128, device=device)
    twice = {name: getattr(weight, name).repeat(8, 1) for name in ("qweight", "zeros", "scales", "dense")}
    weight = weight._replace(layout=("awq", 4, 1024, 128, 128, 0), **twice)
    weight = weight._replace(scales=weight.scales * 1024, dense=weight.dense * 1024)
    x = torch.full((1, 1024), 64.0, device=device).half()
    x[:, 512:] = -63
    assert (x[:, :512].double() @ weight.dense[:512]).abs().max() > 65504
    assert_product(linear(x, weight), x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["awq", "gptq", "gptq-bf16-v2", "gptq-act-order", "hqq", "hqq-3-bits"])
def test_a_busy_card_gives_the_same_bits_every_time(case):
    """Races between programs, and with the kernel before, show only at full size."""
    format, _, _, group, options = CASES[case]
    weight = random_weight(format, 4096, 4096, group, device="cuda", **options)
    for rows in (1, 16, 32, 64, 128, 256, 512, 1024):
        x = inputs(rows, weight)
        first = linear(x, weight)
        assert_product(first, x, weight)
        chains = [linear(linear(linear(x, weight), weight), weight) for _ in range(40)]
        assert_product(chains[0], linear(first, weight), weight)
        assert all(torch.equal(chain, chains[0]) for chain in chains)
