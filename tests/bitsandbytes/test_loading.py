"""The patches that mend transformers 5. bitsandbytes' own code multiplies here."""

import weakref

import bitsandbytes as bnb
import pytest
import torch
import transformers
from safetensors.torch import load_file

from compat_patches.patches.probes.bitsandbytes import load, write_as_transformers_4
from compat_patches.patches.probes.tiny import TOKENS, assert_logits, logits

from .layers import DEVICE
from .models import INT8, NF4, layers_of, needs_five, quantized, saved, without_repacking

pytestmark = needs_five
# A family, and whether its file is made to hold stacks. gpt-oss's and Llama 4's always do, transposed.
MOE = {
    "mixtral": ("mixtral", False),
    "mixtral-stacked": ("mixtral", True),
    "qwen2_moe": ("qwen2_moe", False),
    "gpt_oss": ("gpt_oss", False),
    "llama4": ("llama4_text", False),
    "granite": ("granitemoe", False),
}


@pytest.fixture(autouse=True, scope="module")
def off_the_interpreter(patches_for_the_file):
    patches_for_the_file(COMPAT_PATCHES_DISABLE="bitsandbytes.fast-kernel,bitsandbytes.weight-only-int8")


def experts_of(model):
    return [path for path in layers_of(model) if ".experts." in path]


def assert_same_files(first, second):
    one, other = (load_file(folder / "model.safetensors") for folder in (first, second))
    assert one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


@pytest.mark.parametrize("case", MOE)
def test_experts_are_quantized_saved_and_stacked_again(case, tmp_path):
    source = saved(tmp_path / "dense", *MOE[case], num_hidden_layers=1)
    model, dense = quantized(source, INT8), load(source)
    assert len(experts_of(model)) == 3 * 4

    model.save_pretrained(tmp_path / "first")
    again = load(tmp_path / "first")
    assert torch.equal(logits(again), logits(model))
    again.save_pretrained(tmp_path / "second")
    assert_same_files(tmp_path / "first", tmp_path / "second")

    weights = again.dequantize(torch.float16).state_dict()
    assert weights.keys() == dense.state_dict().keys()
    for name, weight in dense.state_dict().items():
        assert (weights[name] - weight).abs().max() <= weight.abs().max() / 200, name


def test_stacks_that_the_file_holds_transposed(tmp_path):
    if "qwen3_vl_moe" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs Qwen3-VL")
    sizes = {"hidden_size": 64, "intermediate_size": 64}
    text = {**sizes, "vocab_size": 128, "num_hidden_layers": 1, "num_experts": 2, "moe_intermediate_size": 128}
    text.update(num_attention_heads=2, num_key_value_heads=2, num_experts_per_tok=1)
    vision = {**sizes, "depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": []}
    kind = transformers.Qwen3VLMoeForConditionalGeneration
    dense = kind(transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision))
    stacks = {name: weight for name, weight in dense.state_dict().items() if ".experts." in name}
    files = {**dense.state_dict(), **{name: weight.mT.contiguous() for name, weight in stacks.items()}}
    dense.save_pretrained(tmp_path, state_dict=files, save_original_format=False)

    model = kind.from_pretrained(tmp_path, **INT8)
    assert len(experts_of(model)) == 3 * 2
    weights = model.dequantize().state_dict()
    assert all(torch.allclose(weights[name].cpu(), stack, atol=1e-3) for name, stack in stacks.items())


def test_one_projection_is_dense_at_a_time(tmp_path, monkeypatch):
    source, seen, most = saved(tmp_path, "gpt_oss"), [], []
    quantize = bnb.functional.quantize_4bit

    def watching(weight, **settings):
        seen.append(weakref.ref(weight.untyped_storage()))
        most.append(sum(storage.nbytes() for each in seen if (storage := each()) is not None))
        return quantize(weight, **settings)

    monkeypatch.setattr(bnb.functional, "quantize_4bit", watching)
    model = quantized(source)
    assert max(most) == max(2 * layer.in_features * layer.out_features for layer in layers_of(model).values())


def test_device_map_auto_plans_for_quantized_experts(tmp_path):
    source = saved(tmp_path, "qwen3_moe", num_experts=32, num_hidden_layers=4)
    room = {0 if DEVICE == "cuda" else "cpu": load(source).get_memory_footprint() * 3 // 4}
    model = quantized(source, device_map="auto", max_memory=room)
    assert {parameter.device.type for parameter in model.parameters()} == {DEVICE}


def test_skipped_experts_stay_stacked(tmp_path):
    model = quantized(saved(tmp_path, "mixtral"), {**NF4, "llm_int8_skip_modules": ["lm_head", "experts"]})
    assert not experts_of(model) and model.model.layers[0].mlp.experts.down_proj.dim() == 3


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_one_skipped_block_keeps_its_weights(family, tmp_path):
    source = saved(tmp_path / "dense", family)
    model = quantized(source, {**NF4, "llm_int8_skip_modules": ["lm_head", "0.mlp.experts"]})
    assert {path.split(".")[2] for path in experts_of(model)} == {"1"}
    model.save_pretrained(tmp_path / "saved")
    again, dense = load(tmp_path / "saved").dequantize(torch.float16), load(source)
    assert torch.equal(*(each.model.layers[0].mlp.experts.gate_up_proj for each in (again, dense)))


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "phimoe", "granitemoe"])
def test_a_checkpoint_of_transformers_4(family, tmp_path):
    expected = write_as_transformers_4(tmp_path / "old", family)
    model = without_repacking(load(tmp_path / "old"))
    assert_logits(logits(model), expected, "the checkpoint")
    model.save_pretrained(tmp_path / "new")
    assert torch.equal(logits(without_repacking(load(tmp_path / "new"))), logits(model))


def test_a_packed_layer_of_a_familys_own_class(tmp_path):
    dense = saved(tmp_path / "dense", "falcon")
    with pytest.MonkeyPatch.context() as as_on_4:
        as_on_4.setattr("transformers.models.falcon.modeling_falcon.FalconLinear", torch.nn.Linear)
        model = quantized(dense, INT8)
    model.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved")
    assert layers_of(again).keys() == layers_of(model).keys() != set()
    assert torch.equal(logits(again), logits(model))


def test_a_checkpoint_with_dense_experts_loads_as_it_is(tmp_path, patches):
    patches(COMPAT_PATCHES_DISABLE="bitsandbytes.*")
    model = quantized(saved(tmp_path / "dense", "mixtral"))
    model.save_pretrained(tmp_path / "first")
    expected = logits(model)
    patches(COMPAT_PATCHES_DISABLE="bitsandbytes.fast-kernel")
    again = without_repacking(load(tmp_path / "first"))
    assert not experts_of(again) and torch.equal(logits(again), expected)
    again.save_pretrained(tmp_path / "second")
    assert_same_files(tmp_path / "first", tmp_path / "second")


def test_a_quantized_state_dict(tmp_path):
    model = quantized(saved(tmp_path, "qwen3_moe"))
    config = type(model.config).from_dict(model.config.to_dict())
    again = type(model).from_pretrained(None, config=config, state_dict=model.state_dict(), dtype=model.dtype)
    assert torch.equal(logits(without_repacking(again)), logits(model))


def test_the_keywords(tmp_path):
    source = saved(tmp_path)
    model = load(source, **NF4, bnb_4bit_compute_dtype=torch.bfloat16, llm_int8_skip_modules=["lm_head", "v_proj"])
    layers = layers_of(model)
    assert len(layers) == 2 * 6
    for layer in layers.values():
        state = layer.weight.quant_state
        assert (state.quant_type, state.nested, layer.compute_dtype) == ("nf4", True, torch.bfloat16)
    assert load(source, load_in_4bit=False, load_in_8bit=True).is_loaded_in_8bit
    assert not layers_of(load(source, load_in_4bit=False, load_in_8bit=False))
    with pytest.raises(ValueError, match="load_in_4bit or quantization_config"):
        quantized(source, load_in_4bit=True)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt_oss", {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}),
        ("mixtral", {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
    ],
    ids=["parameters", "modules", "all-linear"],
)
def test_an_adapter_of_quantized_experts_fits_the_dense_model(family, targets, tmp_path):
    peft = pytest.importorskip("peft")
    source = saved(tmp_path / "dense", family, num_experts_per_tok=4)
    model = peft.get_peft_model(quantized(source), peft.LoraConfig(r=2, init_lora_weights=False, **targets))
    model(TOKENS.to(DEVICE), labels=TOKENS.to(DEVICE)).loss.backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert any(".experts." in name for name in trained) and all(weight.grad.any() for weight in trained.values())
    model.save_pretrained(tmp_path / "adapter")

    expected = logits(model)
    for base in (quantized(source), quantized(source).dequantize()):
        assert_logits(logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), expected, "the adapter")
    merged = without_repacking(model.merge_and_unload())
    assert len(experts_of(merged)) == 2 * 3 * 4, "PEFT quantizes the sums again"
