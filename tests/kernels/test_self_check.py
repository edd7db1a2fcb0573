"""Every kernel proves itself on first use. Without a GPU, the interpreter runs the same checks."""

import ast
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch.overrides import TorchFunctionMode

from compat_patches import cli
from compat_patches.cli import verify, verify_kernels
from compat_patches.engine.settings import active
from compat_patches.kernels import describe_back_end
from compat_patches.kernels.device import GpuInfo
from compat_patches.kernels.interface import Unavailable, WeightSpec
from compat_patches.kernels.triton import catalogue
from compat_patches.kernels.triton.formats import awq
from compat_patches.kernels.triton.formats.tiling import Tiling
from compat_patches.kernels.triton.matmul import checks
from compat_patches.kernels.triton.matmul.product import Product, Weights
from compat_patches.kernels.triton.matmul.samples import sample_product
from compat_patches.kernels.triton.matmul.schedules import PipelinedTile
from compat_patches.kernels.triton.ops.gather import Gather
from compat_patches.kernels.triton.ops.norm import RmsNorm
from compat_patches.kernels.triton.runtime import registry, verdicts
from compat_patches.kernels.triton.runtime.compiled import CompiledKernel
from compat_patches.kernels.triton.runtime.launcher import Device, device_for
from compat_patches.kernels.triton.runtime.trial import Mismatch
from compat_patches.layers.moe import grouped_forward
from compat_patches.probing.process import Crashed
from tests.conftest import GPUS
from tests.oracle import assert_product, random_weight
from tests.processes import ROOT
from tests.row_oracle import KINDS, random_rows

from .calls import linear
from .conftest import forget_kernels
from .test_grouped import assert_right, block, routed

awq_unpack = awq.unpack


@pytest.fixture
def here(device, fresh_kernels, monkeypatch):
    monkeypatch.setattr(GpuInfo, "needs_self_check", True)
    return device_for(torch.empty(0, device=device).device)


@pytest.fixture
def checked(here, monkeypatch, tmp_path):
    """The names of the variants that get checked, starting from an empty cache."""
    names, check = [], Device.check
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Device, "check", lambda self, some: names.extend(v.name for v in some) or check(self, some))
    return names


@pytest.fixture
def two_tiles(monkeypatch):
    tiles = Tiling.tiles
    monkeypatch.setattr(Tiling, "tiles", lambda *layer: tiles(*layer)[:2])


def spoil(monkeypatch, name, how, output=1):
    """Has every variant of a kernel do something to one of its tensors afterwards."""
    launch = CompiledKernel.launch

    def spoiled(variant, grid, stream, tensors, numbers):
        launch(variant, grid, stream, tensors, numbers)
        if variant.name == name:
            how(tensors[output].view(-1))

    monkeypatch.setattr(CompiledKernel, "launch", spoiled)


def flip_one(out):
    out[out.double().nan_to_num().abs().argmax()] *= -1


def normed(here):
    x = torch.ones(2, 64, device=here.device, dtype=torch.float16)
    return RmsNorm(x[0], 1e-6, 0.0)(x)


def our_warnings(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(each.message) for each in caught if "compat_patches" in str(each.message)]


def test_every_kernel_is_registered(here):
    catalogue.examples(here.gpu)
    trees = (ast.parse(file.read_bytes()) for file in (ROOT / "compat_patches/kernels/triton").rglob("*.py"))
    functions = (node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef))
    kernels = {
        f.name
        for f in functions
        if f.name.endswith("_kernel") and ".jit" in "".join(map(ast.unparse, f.decorator_list))
    }
    assert kernels == registry.entries.keys()


@pytest.mark.slow
@pytest.mark.parametrize("share", range(8 if GPUS else 1))
def test_the_examples_pass(share, here):
    variants = catalogue.examples(here.gpu)
    # The interpreter would take minutes for all. It gets the first of each kernel.
    variants = variants[share::8] if GPUS else list({variant.name: variant for variant in variants[::-1]}.values())
    here.build(variants)
    assert [variant.failure for variant in variants if variant.failure] == []
    assert {str(variant): fault for variant, fault in zip(variants, here.check(variants)) if fault} == {}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inputs", [64, 128, 256])
def test_a_narrow_layers_sample_has_a_step_for_every_program(kind, inputs):
    """In a pipelined kernel, a program without one would be waited for without end."""
    gpu, spec = GpuInfo((8, 6), 80, (3, 6)), WeightSpec.of(random_rows(kind, inputs, 64)[0])
    product = Product((spec,), torch.float16, Weights.ONE, gpu)
    tile = product.tiles()[1]
    sample = sample_product(SimpleNamespace(variant=product.variant(tile), device=spec.device, gpu=gpu))
    assert sample.shape[0] > 1024
    for each in (product, sample):
        pipelined = PipelinedTile(16, 64)
        for schedule in checks._schedules(each, pipelined, 25):
            shared = each.count_tiles(pipelined, 25) - schedule.data_parallel_tiles
            assert shared == 0 or shared * each.shape[0] // 64 >= schedule.stream_k_programs


@triton.jit
def wrong_unpack(w0, w1, w2, w3, w4, w5, tile, start, N, K, groups, period, META: tl.constexpr):
    """In one tile size, one column loses its second step."""
    values, scale = awq_unpack(w0, w1, w2, w3, w4, w5, tile, start, N, K, groups, period, META)
    if META.value.BLOCK_M == META.value.SPOILED:
        is_lost = (tl.arange(0, META.value.BLOCK_N)[:, None] == 77) & (start == META.value.BLOCK_K)
        scale = tl.where(is_lost, tl.zeros_like(scale), scale)
    return values, scale


def plant(monkeypatch, block_m):
    constants = awq.AwqTiling.constants
    monkeypatch.setattr(awq.AwqTiling, "unpack", wrong_unpack)
    monkeypatch.setattr(awq.AwqTiling, "constants", lambda tiling: {**constants(tiling), "SPOILED": block_m})


@pytest.mark.parametrize(("rows", "name"), [(3, "matmul_kernel"), (5000, "dequantize_kernel")])
def test_a_wrong_variant_is_dropped_and_the_result_is_right(rows, name, here, checked, two_tiles, monkeypatch):
    if name == "matmul_kernel" and not here.gpu.has_tensor_cores(torch.float16):
        pytest.skip("this GPU runs no tile that calls `unpack`")
    monkeypatch.setattr(awq.AwqTiling, "staged", None)
    block_m = 0 if name == "dequantize_kernel" else 8 if here.gpu.unpacks_in_registers else 16
    plant(monkeypatch, block_m)
    weight, x = random_weight("awq", 256, 128, 128, device=here.device), torch.randn(rows, 256).to(here.device).half()
    with monkeypatch.context() as unchecked, pytest.raises(AssertionError):
        unchecked.setattr(GpuInfo, "needs_self_check", False)
        assert_product(linear(x, weight), x, weight)

    for is_known in (False, True):  # the second time as in a later process
        forget_kernels()
        checked.clear()
        (warning,) = our_warnings(lambda: [assert_product(linear(x, weight), x, weight) for _ in range(2)])
        assert f"{name} failed its self-check" in warning and "verify --kernels" in warning
        assert bool(checked) != is_known
        assert f"run, but {name} failed" in describe_back_end("triton")


def test_strict_raises(here, checked, monkeypatch):
    spoil(monkeypatch, "rms_norm_kernel", flip_one, output=4)
    monkeypatch.setattr(active, "strict", True)
    with pytest.raises(Mismatch, match="1 of 192 elements"):
        normed(here)


FAULTS = {
    "elements are wrong": flip_one,
    r"\[2, 63\] is nan": lambda out: out[-1].fill_(torch.nan),  # as if it were not written
    "wrote outside": lambda out: out.as_strided((1,), (1,), out.storage_offset() + len(out)).zero_(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_small_kernel_that_is_dropped_is_unavailable(fault, here, checked, monkeypatch):
    spoil(monkeypatch, "rms_norm_kernel", FAULTS[fault], output=4)
    with pytest.warns(RuntimeWarning, match=fault) as caught:
        for _ in range(2):
            with pytest.raises(Unavailable, match=fault):
                normed(here)
    assert len(caught) == len(checked) == 1


def test_torch_gathers_in_the_place_of_a_dropped_kernel(here, checked, monkeypatch):
    spoil(monkeypatch, "gather_kernel", flip_one)
    x, order = torch.randn(3, 64, device=here.device).half(), torch.randperm(64, device=here.device)
    (warning,) = our_warnings(
        lambda: torch.testing.assert_close(Gather(64, x.dtype, x.device)(x, order.int()), x[:, order])
    )
    assert "and so did" in warning


@pytest.mark.parametrize("name", ["grouped_kernel", "combine_kernel", "activation_kernel"])
def test_a_block_of_experts_is_right_whichever_kernel_is_dropped(name, here, checked, monkeypatch):
    tiles = Tiling.tiles
    monkeypatch.setattr(Tiling, "tiles", lambda *layer: tiles(*layer)[:1])
    monkeypatch.setattr(awq.AwqTiling, "pipelined", None)
    if name != "grouped_kernel":  # its check takes the interpreter seconds
        monkeypatch.setitem(registry.entries, "grouped_kernel", registry.Entry(lambda trial: None, None))
    spoil(monkeypatch, name, flip_one)
    experts = block("awq", here.device, count=2, hidden=128, inner=128)
    routing = routed(experts, 1)
    with pytest.warns(RuntimeWarning, match=f"{name} failed"):
        out = grouped_forward(experts, *routing)
    assert (out is not None) == (name == "activation_kernel")
    assert_right(experts, *routing, run=lambda experts, *routing: experts(*routing) if out is None else out)


def test_a_verdict_holds_until_the_card_the_compiler_or_the_source_changes(here, checked, monkeypatch):
    def is_checked_again():
        forget_kernels()
        checked.clear()
        normed(here)
        return bool(checked)

    def build_otherwise(variant, gpu, build=CompiledKernel.build):
        build(variant, gpu)
        variant.binary += b"from another ptxas"

    assert [is_checked_again() for _ in range(2)] == [True, False]
    for change in (
        ("compat_patches.kernels.triton.runtime.launcher.gpu_info", lambda device: here.gpu._replace(name="another")),
        (triton, "__version__", triton.__version__ + "+git"),
        (CompiledKernel, "build", build_otherwise),
        (verdicts, "_source_digest", lambda: "edited"),
    ):
        monkeypatch.setattr(*change)
        assert [is_checked_again() for _ in range(2)] == [True, False]


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"[]", b'{"fault": ""}', b'{"variant": "oth'])
def test_a_damaged_verdict_is_made_again(content, here, checked, tmp_path):
    normed(here)
    (file,) = tmp_path.glob("*/rms_norm_kernel-*.json")
    whole = file.read_bytes()
    file.write_bytes(content)
    forget_kernels()
    assert our_warnings(lambda: normed(here)) == [] and len(checked) == 2 and file.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_only_the_check(here, checked, tmp_path):
    normed(here)
    (file,) = tmp_path.glob("*/rms_norm_kernel-*.json")
    file.unlink()
    file.parent.rmdir()
    file.parent.touch()  # root may write anywhere, but cannot make a folder where a file is
    forget_kernels()
    assert our_warnings(lambda: normed(here)) == [] and len(checked) == 2


def test_writers_of_one_verdict_never_show_a_reader_half_of_it(here, checked):
    variant = catalogue.examples(here.gpu)[0]
    verdicts.write(variant, here.gpu, "x" * 100_000)

    def write_and_read(letter):
        verdicts.write(variant, here.gpu, letter * 100_000)
        return len(verdicts.read(variant, here.gpu))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, "abcdefgh" * 8)) == {100_000}


class Refusing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func is not torch.randn, "a mode of the caller's saw the check"
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
def test_the_caller_s_modes_and_random_state_play_no_part(default, here, checked, two_tiles):
    weight, x = random_weight("gptq", 256, 128, 128, device=here.device), torch.randn(2, 256).to(here.device).half()
    states = [torch.get_rng_state, *[torch.cuda.get_rng_state] * GPUS]
    before = [state() for state in states]
    torch.set_default_dtype(default)
    try:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), torch.device("meta"), Refusing():
            assert our_warnings(lambda: (linear(x, weight), normed(here))) == []
    finally:
        torch.set_default_dtype(torch.float32)
    assert {"matmul_kernel", "dequantize_kernel", "rms_norm_kernel"} <= set(checked)
    assert all(torch.equal(state(), earlier) for state, earlier in zip(states, before))


@pytest.mark.gpu
def test_nor_do_settings_of_the_whole_process(here, checked):
    torch.set_default_tensor_type(torch.cuda.HalfTensor)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert our_warnings(lambda: normed(here)) == [] and torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.set_default_tensor_type(torch.FloatTensor)
    assert checked == ["rms_norm_kernel"]


def test_nothing_is_checked_or_run_unchecked_during_a_capture(here, checked, two_tiles, monkeypatch):
    weight, x = random_weight("awq", 128, 128, 128, device=here.device), torch.randn(2, 128).to(here.device).half()
    launched, launch = [], Device.launch
    monkeypatch.setattr(Device, "launch", lambda *args: launch(*args) or launched.append(args[1].name))
    with monkeypatch.context() as during, pytest.warns(RuntimeWarning, match="Call the model once before"):
        during.setattr(Device, "_is_capturing", lambda device: True)
        assert_product(linear(x, weight), x, weight)
        with pytest.raises(Unavailable, match="being captured"):
            normed(here)
    assert checked == launched == []
    assert_product(linear(x, weight), x, weight)
    normed(here)
    assert checked == launched == ["matmul_kernel", "rms_norm_kernel"]


@pytest.mark.gpu
def test_a_real_capture_before_any_check(here, checked):
    weight, x = random_weight("awq", 128, 128, 128, device="cuda"), torch.randn(2, 128, device="cuda").half()
    graph, _ = torch.cuda.CUDAGraph(), x @ x.T  # as for any model, cuBLAS must have started
    with pytest.warns(RuntimeWarning, match="Call the model once before"), torch.cuda.graph(graph):
        out = linear(x, weight)
    graph.replay()
    assert_product(out, x, weight)
    assert checked == []


def test_verify_names_a_variant_that_is_wrong_and_one_that_crashes(here, checked, monkeypatch, capsys):
    def in_this_process(function, variables):
        if any(job.kernel == "top_k_kernel" for job in [*getattr(function, "args", ()), ()][0]):
            raise Crashed("crashed with exit code -11")
        return function()

    small = {each.name: each for each in catalogue.examples(here.gpu)}
    names = ("rms_norm_kernel", "top_k_kernel", "combine_kernel")
    monkeypatch.setattr(catalogue, "examples", lambda gpu: [small[name] for name in names])
    for module in (verify, verify_kernels):
        monkeypatch.setattr(module, "in_fresh_process", in_this_process)
    spoil(monkeypatch, "combine_kernel", flip_one)
    assert cli.main(["verify", "--kernels", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    outcomes = [(each["kernel"], each["outcome"]) for each in report["kernels"]]
    assert outcomes == list(zip(names, ("right", "crashed or hung", "wrong"))) and report["packages"]["triton"]
    assert cli.main(["verify", "--kernels"]) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert "1 right; 1 wrong; 0 not built; 1 crashed" in text and "combine_kernel: wrong: 1 of" in text
