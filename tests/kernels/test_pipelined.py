"""Hopper's kernel for many rows. Triton's interpreter cannot run it, so without a GPU it is only compiled."""

import itertools
import re

import pytest
import torch

from compat_patches import kernels
from compat_patches.formats import AwqLayout, FloatZerosLayout, GptqLayout
from compat_patches.kernels.device import GpuInfo, gpu_info, triton_release
from compat_patches.kernels.interface import WeightSpec
from compat_patches.kernels.triton import launcher, pipelined
from tests.oracle import assert_product, random_weight
from tests.processes import in_fresh_process

from .calls import linear, packed

H100 = GpuInfo((9, 0), 132, (3, 6))
BF16 = {"dtype": torch.bfloat16}
CASES = {
    "awq": ("awq", 128, {}),
    "awq-bf16-group-32": ("awq", 32, BF16),
    "gptq": ("gptq", 128, {}),
    "gptq-bf16-v2-one-group": ("gptq", 1152, {"v2": True, **BF16}),
    "float-zeros": ("float-zeros", 64, {}),
}


def pieces_of(program, schedule, tiles, steps):
    """As the diagram in jit/pipelined/schedule.py has it: a set of (tile, step)."""
    whole = {(tile, step) for tile in range(program, schedule.whole, schedule.programs) for step in range(steps)}
    shared = (tiles - schedule.whole) * steps
    begin, end = (min(edge, schedule.sharers) * shared // schedule.sharers for edge in (program, program + 1))
    return whole, {(schedule.whole + place // steps, place % steps) for place in range(begin, end)}


@pytest.mark.parametrize("tile", pipelined.TILES, ids=lambda tile: tile.block_m)
def test_every_schedule_takes_each_step_once_and_no_sharer_is_idle(tile):
    """A program would wait for ever for an idle one, and has room to pass on the sums of one tile only."""
    for k, n, rows in itertools.product((128, 896, 2048), (32, 1024, 18944), (17, 300)):
        layout, tiles = AwqLayout(4, k, n, 128), -(-rows // tile.block_m) * -(-n // 128)
        for schedule in pipelined.schedules(layout, rows, tile, H100):
            taken = [pieces_of(program, schedule, tiles, k // 128) for program in range(schedule.programs)]
            every = sorted(step for whole, shared in taken for step in (*whole, *shared))
            assert every == list(itertools.product(range(tiles), range(k // 128)))
            if schedule.whole < tiles:
                assert all(1 <= len({tile for tile, _ in shared}) <= 2 for _, shared in taken[: schedule.sharers])
            assert schedule.scratch_floats * 4 < k * n * 2 and schedule.scratch_floats <= launcher.LARGEST_KEPT_SCRATCH


def test_the_choice_fills_the_card_and_leaves_long_prompts_to_cublas():
    for k, n in ((4096, 4096), (14336, 4096), (4096, 14336)):
        assert (
            pipelined.choose_schedule(AwqLayout(4, k, n, 128), pipelined.TILES, 128, H100).programs
            > 0.8 * H100.multiprocessors
        )
        assert pipelined.choose_schedule(AwqLayout(4, k, n, 128), pipelined.TILES, 8192, H100) is None


@pytest.mark.parametrize(
    ("weight", "options", "card"),
    [
        (("awq", 256, 128, 128), {}, H100._replace(capability=(8, 9))),
        (("awq", 256, 128, 128), {}, H100._replace(triton=(3, 5))),
        (("awq", 192, 128, 64), {}, H100),
        (("awq", 256, 136, 128), {}, H100),
        (("awq", 256, 128, 16), {}, H100),
        (("awq", 256, 128, 128), {"dtype": torch.float32}, H100),
        (("gptq", 256, 128, 128), {"bits": 8}, H100),
        (("gptq", 256, 128, 128), {"act_order": True}, H100),
        (("hqq", 256, 128, 64), {}, H100),
    ],
)
def test_what_it_cannot_read_is_left_to_the_plain_kernel(weight, options, card):
    def tiles(weight, card):
        return pipelined.tiles_for(WeightSpec.of(packed(weight)), torch.float16, card)

    assert tiles(random_weight("awq", 256, 128, 128), H100)
    assert not tiles(random_weight(*weight, **options), card)


def compile_tiles():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.experimental.gluon._runtime import GluonASTSource

    from compat_patches.kernels.triton.jit.pipelined.kernel import pipelined_kernel as kernel

    # Each tile once, with groups that fill its shared memory.
    layouts = [
        FloatZerosLayout(4, 4096, 4096, 32),
        GptqLayout(4, 4096, 4096, 32, 1),
        *[AwqLayout(4, 4096, 4096, 64)] * 2,
    ]
    for tile, layout, dtype in zip(pipelined.TILES, layouts, itertools.cycle(("bf16", "fp16"))):
        pointers = dict.fromkeys(("x", "out", "scales", "bias"), dtype)
        pointers |= {"scratch": "fp32", "qweight": "i32", "zeros": "i32", "g_idx": "i32"}
        variant = pipelined.constexprs(layout, tile)
        constants = {name: variant.pop(name) for name in kernel.arg_names if name in variant}
        signature = {name: f"*{pointers[name]}" if name in pointers else "i32" for name in kernel.arg_names}
        signature |= dict.fromkeys(constants, "constexpr")
        hints = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
        source = GluonASTSource(kernel, signature, constants, hints)
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=variant)
        assert compiled.metadata.shared <= 227 << 10, (tile, compiled.metadata.shared)
        products = re.findall(r"HGMMA.*", compiled.asm["sass"])
        assert not all("gsb0" in product for product in products), f"each product waits for the last: {tile}"
        print(tile.block_m)


@pytest.mark.slow
@pytest.mark.skipif(
    not H100._replace(triton=triton_release()).has_pipelined_kernel, reason="this release of Triton does not get it"
)
def test_every_tile_compiles_fits_and_overlaps_its_products():
    assert in_fresh_process(compile_tiles).stdout.split() == [str(tile.block_m) for tile in pipelined.TILES]


@pytest.fixture
def card(fresh_kernels):
    gpu = gpu_info(torch.device("cuda", 0))
    if not gpu.has_pipelined_kernel:
        pytest.skip("this GPU or release of Triton does not get it")
    return gpu


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_every_tile_and_schedule_is_right_whatever_scratch_held(case, card, monkeypatch):
    format, group, options = CASES[case]
    weight = random_weight(format, 1152, 8864, group, device="cuda", **options)  # the last tile has 32 columns
    bias, fills = torch.randn(8864).to(weight.scales) * 0.1, itertools.cycle((0, -1, 0x7FA6D2B9))

    def dirty_scratch(device, like, floats, keep=True):
        return like.new_full((floats,), next(fills), dtype=torch.int32).view(torch.float32)

    monkeypatch.setattr(launcher.Device, "scratch", dirty_scratch)
    tiles, shared = pipelined.tiles_for(WeightSpec.of(packed(weight)), bias.dtype, card), 0
    for tile, blocks in itertools.product(tiles, (1, 2)):
        x = torch.randn(blocks * tile.block_m - 5, 1152).to(weight.scales)
        for schedule in pipelined.schedules(packed(weight).layout, len(x), tile, card):
            monkeypatch.setattr(pipelined, "choose_schedule", lambda *_, chosen=schedule: chosen)
            kernels.choose_kernel.cache_clear()
            first, *others = (linear(x, weight, bias) for _ in range(3))
            assert_product(first, x, weight, bias)
            assert all(torch.equal(other, first) for other in others)
            shared += schedule.sharers > 1
    assert shared >= 2 * len(tiles) >= 6


@pytest.mark.gpu
@pytest.mark.parametrize(("stored", "given"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_the_chosen_schedule_with_scales_of_another_type(stored, given, card):
    weight = random_weight("awq", 2304, 1024, 128, dtype=stored, device="cuda")
    for rows in (17, 33, 77, 200, 333):
        assert pipelined.choose_schedule(packed(weight).layout, pipelined.TILES, rows, card) or rows > 128
        x = torch.randn(rows, 2304, device="cuda").to(given)
        assert_product(linear(x, weight), x, weight)
