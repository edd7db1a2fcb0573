"""The pipelined kernels. Triton's interpreter cannot run them, so without a GPU only their schedules are tested."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from compat_patches import kernels
from compat_patches.kernels.device import GpuInfo, gpu_info
from compat_patches.kernels.interface import WeightSpec
from compat_patches.kernels.triton.matmul import plan
from compat_patches.kernels.triton.matmul.heuristics import choose_schedule
from compat_patches.kernels.triton.matmul.merged import MergedLinear
from compat_patches.kernels.triton.matmul.product import Product, Weights
from compat_patches.kernels.triton.matmul.schedules import architecture_of, schedules
from compat_patches.kernels.triton.runtime import compiled, launcher
from tests.oracle import TOLERANCE, assert_product, random_weight, relative_error

from .calls import linear, packed
from .test_grouped import assert_right, block, routed
from .test_tiling import product_of

H100, RTX_3090 = GpuInfo((9, 0), 132, (3, 6)), GpuInfo((8, 6), 82, (3, 6))
TILES = [(gpu, tile) for gpu in (H100, RTX_3090) for tile in architecture_of(gpu).tiles]
BF16 = {"dtype": torch.bfloat16}
CASES = {
    "awq": ("awq", 128, {}),
    "awq-bf16-group-32": ("awq", 32, BF16),
    "gptq": ("gptq", 128, {}),
    "gptq-bf16-v2-one-group": ("gptq", 1152, {"v2": True, **BF16}),
    "float-zeros": ("float-zeros", 64, {}),
}


def product_for(weight, dtype, card):
    return Product((WeightSpec.of(packed(weight)),), dtype, Weights.ONE, card)


def pieces_of(program, schedule, tiles, steps):
    """As the diagram in jit/pipelined/schedule.py has it: a set of (tile, step)."""
    whole = {
        (tile, step)
        for tile in range(program, schedule.data_parallel_tiles, schedule.programs)
        for step in range(steps)
    }
    shared = (tiles - schedule.data_parallel_tiles) * steps
    begin, end = (
        min(edge, schedule.stream_k_programs) * shared // schedule.stream_k_programs for edge in (program, program + 1)
    )
    return whole, {(schedule.data_parallel_tiles + place // steps, place % steps) for place in range(begin, end)}


@pytest.mark.parametrize(("gpu", "tile"), TILES)
def test_every_schedule_takes_each_step_once_and_no_program_is_idle(gpu, tile):
    """A program would wait for ever for an idle one, and has room to pass on the sums of one tile only."""
    groups = 0
    for k, n, rows in itertools.product((128, 896, 2048), (32, 1024, 18944), (17, 300)):
        tiles, steps = -(-rows // tile.block_m) * -(-n // 128), k // tile.block_k
        for schedule in schedules((k, n), tile, tiles, gpu):
            taken = [pieces_of(program, schedule, tiles, steps) for program in range(schedule.programs)]
            every = sorted(step for whole, shared in taken for step in (*whole, *shared))
            assert every == list(itertools.product(range(tiles), range(steps)))
            sharing = [{tile for tile, _ in shared} for _, shared in taken[: schedule.stream_k_programs]]
            assert schedule.data_parallel_tiles == tiles or all(1 <= len(own) <= 2 for own in sharing)
            if schedule.reduce_group:
                assert sharing == [
                    {schedule.data_parallel_tiles + program // schedule.reduce_group}
                    for program in range(schedule.stream_k_programs)
                ]
                assert schedule.reduce_group <= 8, (
                    "a stream with 8 multiprocessors could not run the whole group at once"
                )
                groups += 1
            assert schedule.scratch_floats * 4 < k * n * 2 and schedule.scratch_floats <= launcher.LARGEST_KEPT_SCRATCH
    assert groups


@pytest.mark.parametrize("gpu", [H100, RTX_3090])
def test_the_choice_fills_the_card_and_leaves_long_prompts_to_cublas(gpu):
    for k, n in ((4096, 4096), (14336, 4096), (4096, 14336)):
        product, tiles = product_of(k, n, gpu, group_size=128), architecture_of(gpu).tiles
        assert choose_schedule(product, tiles, 128).programs > 0.8 * gpu.multiprocessors
        assert choose_schedule(product, tiles, 8192) is None


@pytest.mark.parametrize(
    ("weight", "options", "card"),
    [
        (("awq", 256, 128, 128), {}, H100._replace(capability=(7, 5))),
        (("awq", 256, 128, 128), {}, H100._replace(capability=(10, 0))),
        (("awq", 256, 128, 128), {}, H100._replace(triton=(3, 5))),
        (("awq", 160, 128, 32), {}, H100),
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
        return product_for(weight, torch.float16, card).pipelined_tiles()

    assert tiles(random_weight("awq", 256, 128, 128), H100)
    assert not tiles(random_weight(*weight, **options), card)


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
    product, kinds = product_for(weight, bias.dtype, card), set()
    for tile, blocks in itertools.product(product.pipelined_tiles(), (1, 2)):
        x = torch.randn(blocks * tile.block_m - 5, 1152).to(weight.scales)
        for schedule in schedules(product.shape, tile, product.count_tiles(tile, len(x)), card):
            monkeypatch.setattr(plan, "choose_schedule", lambda *_, chosen=schedule: chosen)
            kernels.choose_kernel.cache_clear()
            first, *others = (linear(x, weight, bias) for _ in range(3))
            assert_product(first, x, weight, bias)
            assert all(torch.equal(other, first) for other in others)
            kinds.add("group" if schedule.reduce_group else "shared" if schedule.stream_k_programs > 1 else "whole")
    assert kinds == {"group", "shared", "whole"}


@pytest.mark.gpu
@pytest.mark.parametrize(("stored", "given"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_the_chosen_schedule_with_scales_of_another_type(stored, given, card):
    weight = random_weight("awq", 2304, 1024, 128, dtype=stored, device="cuda")
    product = product_for(weight, given, card)
    for rows in (9, 17, 33, 77, 200, 333):
        assert choose_schedule(product, product.pipelined_tiles(), rows) or rows > 128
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


@pytest.fixture
def launched(monkeypatch):
    names, launch = [], launcher.Device.launch
    monkeypatch.setattr(launcher.Device, "launch", lambda *args: names.append(args[1].name) or launch(*args))
    return names


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["awq", "gptq-bf16-v2-one-group"])
def test_merged_layers(case, card, launched):
    format, group, options = CASES[case]
    weights = [random_weight(format, 1152, n, group, device="cuda", **options) for n in (4128, 1056, 992)]
    biases = [torch.randn(weight.layout[3]).to(weight.scales) for weight in weights]
    merged = MergedLinear(list(map(packed, weights, biases)))
    for rows in (33, 50, 100, 128, 200):
        x = torch.randn(rows, 1152).to(biases[0])
        want = torch.cat([x.double() @ weight.dense + bias for weight, bias in zip(weights, biases)], -1)
        if (out := merged(x)) is not None or rows <= 64:
            assert relative_error(out, want) < TOLERANCE[x.dtype]
            assert all(torch.equal(merged(x), out) for _ in range(20))
    assert set(launched) <= {"ampere_kernel", "hopper_kernel"}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["awq", "gptq", "float-zeros"])
def test_experts(kind, card, launched):
    experts = block(kind, "cuda", count=24, hidden=1152, inner=640, bias=kind == "gptq")
    for tokens in (120, 250, 600, 3000):
        x, chosen, shares = routed(experts, tokens, top_k=4)
        chosen[chosen == 5], chosen[::7, 0] = 6, 24  # one expert gets no slots, and some slots no expert
        assert_right(experts, x, chosen, shares)
    assert {"ampere_kernel", "hopper_kernel"} & set(launched)
