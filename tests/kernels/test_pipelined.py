"""The kernels for many rows. Triton's interpreter cannot run them, so without a GPU they are only compiled."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from compat_patches import kernels
from compat_patches.formats import AwqLayout, FloatZerosLayout, GptqLayout
from compat_patches.kernels.device import GpuInfo, gpu_info, triton_release
from compat_patches.kernels.interface import WeightSpec
from compat_patches.kernels.triton.matmul import pipelined, plan
from compat_patches.kernels.triton.runtime import compiled, launcher
from tests.oracle import assert_product, random_weight
from tests.processes import in_fresh_process

from .calls import linear, packed
from .test_compiling import has_paired_integers

H100, RTX_3090 = GpuInfo((9, 0), 132, (3, 6)), GpuInfo((8, 6), 82, (3, 6))
TILES = [(gpu, tile) for gpu in (H100, RTX_3090) for tile in pipelined.architecture_of(gpu).tiles]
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


@pytest.mark.parametrize(("gpu", "tile"), TILES)
def test_every_schedule_takes_each_step_once_and_no_sharer_is_idle(gpu, tile):
    """A program would wait for ever for an idle one, and has room to pass on the sums of one tile only."""
    teams = 0
    for k, n, rows in itertools.product((128, 896, 2048), (32, 1024, 18944), (17, 300)):
        layout, tiles, steps = AwqLayout(4, k, n, 128), -(-rows // tile.block_m) * -(-n // 128), k // tile.block_k
        for schedule in pipelined.schedules(layout, rows, tile, gpu):
            taken = [pieces_of(program, schedule, tiles, steps) for program in range(schedule.programs)]
            every = sorted(step for whole, shared in taken for step in (*whole, *shared))
            assert every == list(itertools.product(range(tiles), range(steps)))
            sharing = [{tile for tile, _ in shared} for _, shared in taken[: schedule.sharers]]
            assert schedule.whole == tiles or all(1 <= len(own) <= 2 for own in sharing)
            if schedule.team:
                assert sharing == [{schedule.whole + program // schedule.team} for program in range(schedule.sharers)]
                assert schedule.team <= 8, "a stream with 8 multiprocessors could not run the whole team at once"
                teams += 1
            assert schedule.scratch_floats * 4 < k * n * 2 and schedule.scratch_floats <= launcher.LARGEST_KEPT_SCRATCH
    assert teams


@pytest.mark.parametrize("gpu", [H100, RTX_3090])
def test_the_choice_fills_the_card_and_leaves_long_prompts_to_cublas(gpu):
    for k, n in ((4096, 4096), (14336, 4096), (4096, 14336)):
        layout, tiles = AwqLayout(4, k, n, 128), pipelined.architecture_of(gpu).tiles
        assert pipelined.choose_schedule(layout, tiles, 128, gpu).programs > 0.8 * gpu.multiprocessors
        assert pipelined.choose_schedule(layout, tiles, 8192, gpu) is None


@pytest.mark.parametrize(
    ("weight", "options", "card"),
    [
        (("awq", 256, 128, 128), {}, H100._replace(capability=(7, 5))),
        (("awq", 256, 128, 128), {}, H100._replace(capability=(12, 0))),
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


def compile_tile(gpu, tile, layout, dtype):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.experimental.gluon._runtime import GluonASTSource
    from triton.runtime.jit import MockTensor, mangle_type

    zeros = dtype if isinstance(layout, FloatZerosLayout) else torch.int32
    pointers = (dtype, dtype, torch.float32, torch.int32, dtype, zeros, torch.int32, dtype)
    variant, options = plan._pipelined_kernel(layout, tile, pointers, gpu), pipelined.constexprs(layout, tile, gpu)
    names = variant.kernel.arg_names
    constants = {name: options.pop(name) for name in names if name in options}
    signature = {name: mangle_type(MockTensor.wrap_dtype(sample)) for name, sample in zip(names, variant._samples())}
    hints = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    source = GluonASTSource(variant.kernel, signature | dict.fromkeys(constants, "constexpr"), constants, hints)
    assert constants["NUM_STAGES"] >= 3
    target = GPUTarget("cuda", gpu.capability[0] * 10 + gpu.capability[1], 32)
    return triton.compile(source, target=target, options=options)


def compile_tiles():
    """AWQ's finished tile takes the most shared memory, and the smallest groups make the largest stages."""
    others = itertools.cycle((FloatZerosLayout(4, 4096, 4096, 64), GptqLayout(4, 4096, 4096, 128, 1)))
    for gpu, tile in TILES:
        for layout, dtype in ((AwqLayout(4, 4096, 4096, 32), torch.float16), (next(others), torch.bfloat16)):
            code = compile_tile(gpu, tile, layout, dtype)
            assert code.metadata.shared <= (227 if gpu is H100 else 49) << 10, (tile, code.metadata.shared)
            assert not has_paired_integers(code), tile
            if gpu is H100:
                products = re.findall(r"HGMMA.*", code.asm["sass"])
                assert not all("gsb0" in product for product in products), f"each product waits for the last: {tile}"
        print(tile.block_m)


@pytest.mark.slow
@pytest.mark.skipif(
    not H100._replace(triton=triton_release()).has_pipelined_kernel, reason="this release of Triton does not get them"
)
def test_every_tile_compiles_fits_and_overlaps_its_products():
    assert in_fresh_process(compile_tiles).stdout.split() == [str(tile.block_m) for _, tile in TILES]


@pytest.fixture
def card(fresh_kernels):
    gpu = gpu_info(torch.device("cuda", 0))
    if not gpu.has_pipelined_kernel:
        pytest.skip("this GPU or release of Triton does not get it")
    return gpu


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("n", [1568, 18464])  # the last tile has 32 columns; the wider has more tiles than one wave
def test_every_tile_and_schedule_is_right_whatever_scratch_held(case, n, card, monkeypatch):
    format, group, options = CASES[case]
    weight = random_weight(format, 1152, n, group, device="cuda", **options)
    bias, fills = torch.randn(n).to(weight.scales) * 0.1, itertools.cycle((0, -1, 0x7FA6D2B9))

    def dirty_scratch(device, like, floats, keep=True):
        return like.new_full((floats,), next(fills), dtype=torch.int32).view(torch.float32)

    monkeypatch.setattr(launcher.Device, "scratch", dirty_scratch)
    tiles, kinds = pipelined.tiles_for(WeightSpec.of(packed(weight)), bias.dtype, card), set()
    for tile, blocks in itertools.product(tiles, (1, 2)):
        x = torch.randn(blocks * tile.block_m - 5, 1152).to(weight.scales)
        for schedule in pipelined.schedules(packed(weight).layout, len(x), tile, card):
            monkeypatch.setattr(pipelined, "choose_schedule", lambda *_, chosen=schedule: chosen)
            kernels.choose_kernel.cache_clear()
            first, *others = (linear(x, weight, bias) for _ in range(3))
            assert_product(first, x, weight, bias)
            assert all(torch.equal(other, first) for other in others)
            kinds.add("team" if schedule.team else "shared" if schedule.sharers > 1 else "whole")
    assert kinds == {"team", "shared", "whole"}


@pytest.mark.gpu
@pytest.mark.parametrize(("stored", "given"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_the_chosen_schedule_with_scales_of_another_type(stored, given, card):
    weight = random_weight("awq", 2304, 1024, 128, dtype=stored, device="cuda")
    tiles = pipelined.architecture_of(card).tiles
    for rows in (9, 17, 33, 77, 200, 333):
        assert pipelined.choose_schedule(packed(weight).layout, tiles, rows, card) or rows > 128
        x = torch.randn(rows, 2304, device="cuda").to(given)
        assert_product(linear(x, weight), x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("private_launchers", [compiled._PRIVATE_LAUNCHERS, ()], ids=["private", "public"])
def test_memory_that_is_used_again_for_another_shape_and_in_a_new_thread(private_launchers, card, monkeypatch):
    """Hopper's tensor maps are kept by address, and the driver makes none in a thread without a CUDA context."""
    monkeypatch.setattr(compiled, "_PRIVATE_LAUNCHERS", private_launchers)
    memory = torch.randn(64 * 1024, device="cuda").half()
    for format, k, n, rows in itertools.product(("awq", "gptq"), (128, 1024), (32, 512), (33, 64)):
        weight, x = random_weight(format, k, n, 128, device="cuda"), memory[: rows * k].view(rows, k)
        assert_product(linear(x, weight), x, weight)
        with ThreadPoolExecutor(1) as new_thread:
            assert_product(new_thread.submit(linear, x[1:], weight).result(), x[1:], weight)
