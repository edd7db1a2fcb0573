"""PEFT's merge keeps the adapter, and its unmerge gives the base back."""

import copy

import bitsandbytes as bnb
import pytest
import torch

from compat_patches.patches.bitsandbytes import rounding
from compat_patches.patches.probes.bitsandbytes import load, peft_can_merge
from compat_patches.patches.probes.tiny import logits

from .layers import DEVICE, dense_weight, eight_bits, four_bits
from .models import INT8, NF4, can_load, layers_of, quantized, saved, without_compiling, without_repacking

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:.*rounding errors")
WIDE = 2048
LAYERS = {
    "nf4": lambda: four_bits(inputs=WIDE, compress_statistics=False),
    "nf4-nested-bfloat16": lambda: four_bits(torch.bfloat16, True, inputs=WIDE, quant_storage=torch.bfloat16),
    "fp4": lambda: four_bits(inputs=WIDE, quant_type="fp4", blocksize=128),
    "blocks-across-rows": lambda: four_bits(inputs=WIDE + 1),
    "int8": lambda: eight_bits(bias=True, inputs=WIDE),
}


@pytest.fixture(autouse=True)
def off_the_interpreter(patches, monkeypatch):
    patches(COMPAT_PATCHES_DISABLE="bitsandbytes.fast-kernel,bitsandbytes.weight-only-int8")
    monkeypatch.setattr(rounding, "_WEIGHTS_PER_BLOCK", 25 * WIDE)
    torch.manual_seed(0)
    with without_compiling():
        if not peft_can_merge():
            pytest.skip("this PEFT merges only on a GPU")
        yield


def adapted(layer, steps=0.05):
    """With a LoRA that moves a weight by so many steps between two values, and that change."""
    base, is_int8 = torch.nn.Sequential(layer), isinstance(layer, bnb.nn.Linear8bitLt)
    base.is_loaded_in_8bit, base.is_loaded_in_4bit = is_int8, not is_int8
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"], init_lora_weights=False)).eval()
    step = dense_weight(layer).abs().max() / (127 if is_int8 else 8)
    base[0].scaling["default"] *= float(steps * step / base[0].get_delta_weight("default").detach().std())
    return model, base[0].get_delta_weight("default").detach().double()


def tensors_of(layer):
    return {name: tensor.clone() for name, tensor in layer.state_dict().items()}


def assert_same(first, second):
    assert first.keys() == second.keys()
    assert all(torch.equal(*(each[name].flatten().view(torch.uint8) for each in (first, second))) for name in first)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_small_adapter_survives_and_torchs_random_numbers_are_untouched(kind):
    layer = LAYERS[kind]()
    before, size, (model, change) = dense_weight(layer), layer.weight.nbytes, adapted(layer)
    state = torch.get_rng_state()
    assert model.merge_and_unload()[0] is layer and layer.weight.nbytes == size
    assert torch.equal(state, torch.get_rng_state())
    moved = dense_weight(layer) - before
    assert abs((moved * change).sum() / change.square().sum() - 1) < 0.1
    assert (moved - change).square().mean() < 45 * change.square().mean()  # |change| times FP4's widest step


def test_a_large_adapter_is_rounded_to_nearest():
    layer = LAYERS["nf4"]()
    before, (model, change) = dense_weight(layer), adapted(layer, steps=2)
    model.merge_and_unload()
    target = before + change
    nearest = bnb.functional.dequantize_4bit(*bnb.functional.quantize_4bit(target.float(), quant_type="nf4"))
    assert (dense_weight(layer) - target).norm() < 1.001 * (nearest - target).norm()


@pytest.mark.parametrize("kind", ["nf4-nested-bfloat16", "int8"])
def test_unmerging_is_exact_and_merging_repeats(kind):
    layer = LAYERS[kind]()
    (model, _), x = adapted(layer, steps=0.5), torch.randn(2, WIDE, device=DEVICE).to(layer.bias.dtype)
    expected, base, merged = model(x), tensors_of(layer), []
    for _ in range(2):
        model.merge_adapter()
        model(x)
        merged.append(tensors_of(layer))
        model.unmerge_adapter()
        assert_same(tensors_of(layer), base)
        assert torch.equal(model(x), expected)
    assert_same(*merged)


def test_two_adapters_that_were_merged_in_turn():
    layer = LAYERS["nf4"]()
    base, (model, _) = tensors_of(layer), adapted(layer, steps=0.5)
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    for name in ("default", "second"):
        model.merge_adapter([name])
    model.unmerge_adapter()
    assert_same(tensors_of(layer), base)


def test_a_weight_that_was_replaced_while_merged_is_not_thrown_away():
    layer, other = LAYERS["nf4"](), LAYERS["nf4"]()
    model, change = adapted(layer)
    model.merge_adapter()
    layer.weight, expected = other.weight, dense_weight(other) - change
    model.unmerge_adapter()
    assert (dense_weight(layer) - expected).norm() < 0.1 * expected.norm()


@can_load
@pytest.mark.parametrize("settings", [NF4, INT8], ids=["nf4", "int8"])
def test_a_merged_model_with_dora_is_saved_as_bitsandbytes(settings, tmp_path):
    model = quantized(saved(tmp_path / "dense", num_hidden_layers=1), settings)
    paths, config = list(layers_of(model)), peft.LoraConfig(target_modules="all-linear", use_dora=True)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 1e-3)
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    again = without_repacking(load(tmp_path / "merged"))
    assert list(layers_of(again)) == paths and torch.equal(logits(again), logits(merged))
