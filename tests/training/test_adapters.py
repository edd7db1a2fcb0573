"""peft.quantized-lora: PEFT's own layers over packed ones must do what they do over the dense model."""

import pytest
import torch

from compat_patches.layers import linear
from compat_patches.patches.probes.tiny import TOKENS
from tests.oracle import relative_error

from .twins import adapted, assert_same, gradients, logits, trained

FORMS = ["awq", "act-order", "compressed-tensors"]
TARGETS = ["q_proj", "down_proj"]
METHODS = {
    "LoRA": ("LoraConfig", {}),
    "LoRA with biases": ("LoraConfig", {"bias": "all"}),
    "DoRA": ("LoraConfig", {"use_dora": True}),
    "aLoRA": ("LoraConfig", {"alora_invocation_tokens": TOKENS[0, 8:10].tolist(), "task_type": "CAUSAL_LM"}),
    "AdaLoRA": ("AdaLoraConfig", {"total_step": 10}),
    "IA3": ("IA3Config", {"feedforward_modules": ["down_proj"]}),
    "OFT": ("OFTConfig", {"r": 4, "oft_block_size": 0}),
    "LoHa": ("LoHaConfig", {}),
    "LoKr": ("LoKrConfig", {}),
    "VeRA": ("VeraConfig", {"r": 8}),
}


def config_of(peft, method):
    kind, settings = METHODS[method]
    known = {name: value for name, value in settings.items() if name in getattr(peft, kind).__dataclass_fields__}
    if method == "aLoRA" and known != settings:
        pytest.skip(f"PEFT {peft.__version__} has no aLoRA")
    return getattr(peft, kind)(target_modules=TARGETS, **known)


@pytest.mark.parametrize(
    ("method", "form"), [*zip(METHODS, FORMS * 4), *(("DoRA", form) for form in [*FORMS[:2], "fp8", "nvfp4"])]
)
def test_outputs_gradients_and_the_merge_are_the_dense_models(peft, twins, method, form):
    pair = twins(form, "qwen2")
    ours, dense = (adapted(model, config_of(peft, method)) for model in (pair.packed(), pair.dense()))
    assert list(trained(ours)) == list(trained(dense))
    assert relative_error(logits(dense), logits(pair.dense())) > 5e-4
    assert_same(logits(ours), logits(dense))
    assert_same(gradients(ours), gradients(dense))
    if method == "aLoRA":  # which PEFT cannot merge
        before = logits(ours)
        with pytest.raises(NotImplementedError, match="aLoRA"):
            ours.merge_and_unload()
        assert_same(logits(ours), before)
    else:
        assert_same(logits(ours.merge_and_unload()), logits(dense.merge_and_unload()))


def test_each_row_of_a_batch_takes_its_own_adapter(peft, twins):
    ours, dense = (adapted(model, config_of(peft, "LoRA")) for model in (twins().packed(), twins().dense()))
    names = ["default", "__base__"]
    assert_same(logits(ours, adapter_names=names), logits(dense, adapter_names=names))


def test_a_lora_step_makes_no_dense_weight_for_peft(peft, twins, monkeypatch):
    monkeypatch.setattr(linear, "_expand", lambda *args: pytest.fail("a weight was expanded"))
    assert gradients(adapted(twins().packed(), config_of(peft, "LoRA"))).any()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"modules_to_save": ["up_proj"]}, "up_proj, which is in modules_to_save"),
    ],
)
def test_what_would_change_the_base_weight_is_refused_by_name(peft, twins, settings, named):
    model = twins().packed()
    with pytest.raises(ValueError, match=f"{named}.*dequantize"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=TARGETS, **settings))
    assert_same(logits(model), logits(twins().dense()))


@pytest.mark.parametrize("method", ["LoRA", "DoRA", "IA3", "OFT", "LoHa"])
def test_a_merge_into_packed_layers_raises_and_loses_nothing(peft, twins, method):
    model = adapted(twins().packed(), config_of(peft, method))
    before = logits(model)
    with pytest.raises(RuntimeError, match=r"merge_and_unload.*dequantize.*compat-patches quantize"):
        model.merge_adapter()
    assert torch.equal(logits(model), before)
    assert_same(logits(model.unload()), logits(twins().dense()))


def test_all_linear_spares_a_packed_head(peft, twins):
    pair = twins("gptq", packs_head=True)
    ours, dense = (adapted(m, peft.LoraConfig(target_modules="all-linear")) for m in (pair.packed(), pair.dense()))
    assert list(trained(ours)) == list(trained(dense))
    assert not [name for name in trained(ours) if "lm_head" in name]
    assert_same(logits(ours), logits(dense))


@pytest.mark.parametrize("form", FORMS)
def test_preparing_for_training_treats_the_formats_alike(peft, twins, form):
    model = peft.prepare_model_for_kbit_training(twins(form).packed(torch_dtype=torch.float16))
    assert model.is_gradient_checkpointing and not trained(model)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    ours, dense = (adapted(m, config_of(peft, "LoRA")).train() for m in (model, twins(form).dense()))
    assert_same(gradients(ours), gradients(dense), 0.02)


@pytest.mark.parametrize(("form", "family"), [*((form, "qwen2") for form in FORMS), ("gptq", "mixtral")])
def test_packed_weights_are_counted(peft, twins, form, family):
    ours, dense = twins(form, family).packed(), twins(form, family).dense()
    for options in ({}, {"exclude_embeddings": True}):
        assert ours.num_parameters(**options) == dense.num_parameters(**options)
    ours, dense = (adapted(model, peft.LoraConfig(target_modules=["q_proj"])) for model in (ours, dense))
    assert ours.get_nb_trainable_parameters() == dense.get_nb_trainable_parameters()
    assert ours.num_parameters(only_trainable=True) == dense.num_parameters(only_trainable=True)


def test_with_the_patch_off_dora_fails(peft, twins, patches):
    model = twins().packed()
    patches(COMPAT_PATCHES_DISABLE="peft.quantized-lora")
    with pytest.raises((ValueError, RuntimeError, TypeError)):
        adapted(model, config_of(peft, "DoRA")).merge_and_unload()
