"""A format needs only its own file and an entry, however unlike the present ones it is."""

import pytest
import torch

from compat_patches.formats import PackedWeight
from compat_patches.kernels import WeightSpec, choose_kernel
from compat_patches.kernels.triton import formats, moe_kernel
from compat_patches.kernels.triton.formats.tiling import Tiling
from compat_patches.kernels.triton.matmul.linear import TritonKernel
from compat_patches.kernels.triton.matmul.merged import MergedLinear
from compat_patches.kernels.triton.matmul.weight_table import NotGroupable, stacked_table
from compat_patches.kernels.triton.ops.activation import Activation
from compat_patches.kernels.triton.runtime.trial import Trial
from tests.oracle import TOLERANCE, relative_error
from tests.processes import in_fresh_process

from . import new_formats
from .compiling import card_of, compile_for
from .new_formats import BlockFp8Layout, Mxfp4Layout, Nf4Layout, Nvfp4Layout

KINDS = {
    "block-fp8": (BlockFp8Layout, 8, 128),
    "nvfp4": (Nvfp4Layout, 4, 16),
    "mxfp4": (Mxfp4Layout, 4, 32),
    "nf4": (Nf4Layout, 4, 64),
}


@pytest.fixture
def entered(monkeypatch, fresh_kernels):
    for layout, tiling in new_formats.ENTRIES.items():
        monkeypatch.setitem(formats.TILINGS, layout, tiling)


class Draw(Trial):
    def __init__(self):
        self.generator = torch.default_generator


def random_weight(kind, k, n, device):
    layout, bits, group_size = KINDS[kind]
    layout = layout(bits, k, n, group_size)
    tiling, specs = new_formats.ENTRIES[type(layout)](layout, False), layout.tensor_specs()
    tensors = {name: tiling.sample(name, spec.shape, spec.dtypes[0], Draw()).to(device) for name, spec in specs.items()}
    return PackedWeight(layout, tensors)


def kernel_for(weight, dtype):
    return choose_kernel(WeightSpec.of(weight), dtype, "triton")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("k", "n", "dtype"), [(256, 160, torch.float16), (192, 40, torch.bfloat16)])
def test_it_gets_the_matmul_and_dequantize_kernels(kind, k, n, dtype, entered, device):
    weight = random_weight(kind, k, n, device)
    kernel, dense = kernel_for(weight, dtype).kernel, weight.dequantize(torch.float64)
    assert isinstance(kernel, TritonKernel) and relative_error(kernel.dequantize(weight), dense) < TOLERANCE[dtype]
    for rows in (1, 13, 40, 100, 300) if device == "cuda" else (3,):
        x = torch.randn(rows, k, device=device).to(dtype)
        assert relative_error(kernel.matmul(x, weight), x.double() @ dense) < TOLERANCE[dtype]


@pytest.mark.parametrize("kind", ["nvfp4", "nf4"])
def test_its_layers_can_be_merged(kind, entered, device):
    weights, x = [random_weight(kind, 128, n, device) for n in (128, 64)], torch.randn(3, 128, device=device).half()
    want = x.double() @ torch.cat([weight.dequantize(torch.float64) for weight in weights], 1)
    assert relative_error(MergedLinear(weights)(x), want) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_stacked_experts_with_biases_and_gpt_oss_s_gate(kind, entered, device):
    def stack(k, n):
        weights, bias = [random_weight(kind, k, n, device) for _ in range(3)], torch.randn(3, n, device=device).half()
        tensors = {name: torch.stack([each.tensors[name] for each in weights]) for name in weights[0].tensors}
        dense = torch.stack([each.dequantize(torch.float64) for each in weights])
        return stacked_table(weights[0].layout, tensors, bias), dense, bias, tensors

    (gate_up, w1, b1, _alive), (down, w2, b2, _alive_too) = stack(128, 256), stack(128, 128)
    kernel = moe_kernel((gate_up.parts,), (down.parts,), 3, torch.float16)
    activation = Activation("silu", is_interleaved=True, alpha=1.702, limit=2.0, up_offset=1.0)
    for tokens in (1, 9, 200) if device == "cuda" else (5,):
        x = torch.randn(tokens, 128, device=device).half() * 4
        shares, chosen = torch.randn(tokens, 3, device=device).softmax(-1).topk(2)
        both = torch.einsum("tk,trkn->trn", x.double(), w1[chosen]) + b1[chosen]
        gate, up = both[..., ::2].clamp(max=2), both[..., 1::2].clamp(-2, 2)
        assert (gate == 2).any() and (up == -2).any()
        results = torch.einsum("trk,trkn->trn", (up + 1) * gate * (1.702 * gate).sigmoid(), w2[chosen]) + b2[chosen]
        got = kernel.run([gate_up], [down], activation, x, chosen, shares)
        assert relative_error(got, (results * shares[..., None]).sum(1)) < 2 * TOLERANCE[x.dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["block-fp8", "nvfp4", "mxfp4"])
def test_it_gets_the_pipelined_kernels_if_it_asks(kind, entered):
    weight = random_weight(kind, 1152, 1056, "cuda")
    plan = kernel_for(weight, torch.bfloat16).kernel._plan
    if not plan.device.gpu.has_pipelined_kernel:
        pytest.skip("this GPU or release of Triton does not get them")
    assert plan.pipelined_tiles and all(plan.variants[tile].is_loaded for tile in plan.pipelined_tiles)


def test_without_an_entry_it_runs_on_plain_torch(fresh_kernels, monkeypatch, device):
    monkeypatch.setitem(formats.TILINGS, Mxfp4Layout, new_formats.Mxfp4Tiling)  # which NVFP4's layout derives from
    weight = random_weight("nvfp4", 128, 128, device)
    assert "do not read the format test-nvfp4" in kernel_for(weight, torch.float16).declined
    with pytest.raises(NotGroupable, match="cannot read"):
        MergedLinear([weight, weight])


def test_without_its_decoding_it_gets_no_kernel():
    class Undecoded(Tiling):
        examples = new_formats.Nf4Tiling.examples

    with pytest.raises(TypeError, match="unpack"):
        Undecoded(Nf4Layout(4, 4096, 4096, 64), False)


@pytest.mark.parametrize(
    "card", [card_of(90)._replace(triton=(3, 6)), card_of(86)._replace(triton=(3, 1)), card_of(75)]
)
def test_it_gets_no_faster_loop_that_it_has_not_asked_for(card):
    tiling = new_formats.Nf4Tiling(Nf4Layout(4, 4096, 4096, 64), False)
    assert {tile.loop for tile in tiling.tiles(card)} == {"mma"} and not tiling.can_be_pipelined(())


def test_values_that_16_bits_would_round_are_left_to_plain_torch_in_float32(entered, device):
    assert "would round" in kernel_for(random_weight("nf4", 128, 128, device), torch.float32).declined
    assert not kernel_for(random_weight("nvfp4", 128, 128, device), torch.float32).declined


def examples(card):
    from compat_patches.kernels.triton import catalogue

    formats.TILINGS.clear()
    formats.TILINGS.update(new_formats.ENTRIES)
    return [variant for variant in catalogue.examples(card) if "META" in variant.constexprs]


def compile_some(sm):
    """For each format and kernel, one tile."""
    for variant in {
        (each.name, each.constexprs["META"].fields["FORMAT"]): each for each in examples(card_of(sm))
    }.values():
        if variant.name != "grouped_kernel":
            compile_for(sm, variant)
            print(variant.name)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the other tests compile and run the kernels")
@pytest.mark.parametrize(("sm", "name"), [(86, "ampere_kernel"), (90, "hopper_kernel")])
def test_it_compiles(sm, name):
    compiled = in_fresh_process(compile_some, sm).stdout.split()
    assert compiled.count("matmul_kernel") == 4 and compiled.count(name) == 3 * card_of(sm).has_pipelined_kernel
