"""A graph repeats no Python, so code that is not known to be replayable runs eagerly, whenever it was put in."""

import functools
import sys
import types
from unittest import mock

import numpy
import pytest
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from compat_patches.graphs.code import ReachableCode
from compat_patches.patches.transformers.generation.frontend import PACKAGES
from tests.loading.checkpoints import DEVICE
from tests.patches.libraries import upstream

from .runs import (
    PROMPT,
    assert_same_logits,
    check_eager,
    check_fast,
    eager_run,
    generate,
    kept_steps,
    needs_transformers,
)


class Wrapper(nn.Module):
    def __init__(self, block, seen):
        super().__init__()
        self.block, self.settings = block, types.SimpleNamespace(seen=seen)

    def forward(self, x):
        self.settings.seen(x)
        return self.block(x)


def spying(function, seen):
    @functools.wraps(function)
    def spy(*args, **kwargs):
        seen(None)
        return function(*args, **kwargs)

    return spy


def source_of(model):
    return sys.modules[type(model).__module__]


def wrap_a_module(model, patch, seen):
    patch.setitem(model.model._modules, "norm", Wrapper(model.model.norm, seen).eval())


def swap_a_class(model, patch, seen):
    kind = type(model.model.norm)
    patch.setattr(model.model.norm, "__class__", type(kind.__name__, (kind,), {"forward": spying(kind.forward, seen)}))


def patch_forward(model, patch, seen):
    patch.setattr(kind := type(model.model.norm), "forward", spying(kind.forward, seen))


def patch_call(model, patch, seen):
    patch.setattr(type(model.model.norm), "__call__", spying(nn.Module.__call__, seen), raising=False)


def patch_a_function(model, patch, seen):
    patch.setattr(source_of(model), "apply_rotary_pos_emb", spying(source_of(model).apply_rotary_pos_emb, seen))


def patch_a_helper_behind_a_decorator(model, patch, seen):
    patch.setattr(source_of(model), "rotate_half", torch.no_grad()(spying(source_of(model).rotate_half, seen)))


def mock_a_helper(model, patch, seen):
    patch.setattr(source_of(model), "rotate_half", mock.Mock(wraps=spying(source_of(model).rotate_half, seen)))


def run_edited_source(model, patch, seen):
    for name, value in {"rotate_half": None, "spy": spying(source_of(model).rotate_half, seen)}.items():
        patch.setattr(source_of(model), name, value, raising=False)
    exec("def rotate_half(x): return spy(x)", vars(source_of(model)))


def patch_torch(model, patch, seen):
    patch.setattr(nn.functional, "silu", spying(nn.functional.silu, seen))


def patch_torchs_attention(model, patch, seen):
    patch.setattr(nn.functional, name := "scaled_dot_product_attention", spying(getattr(nn.functional, name), seen))


def patch_the_cache(model, patch, seen):
    kind = getattr(transformers.cache_utils, "DynamicLayer", transformers.DynamicCache)
    patch.setattr(kind, "update", spying(kind.update, seen))


def register_attention(model, patch, seen):
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    patch.setitem(functions._global_mapping, "sdpa", spying(functions["sdpa"], seen))


def register_a_mask(model, patch, seen):
    functions = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    patch.setitem(functions._global_mapping, "sdpa", spying(functions["sdpa"], seen))


def set_a_function_as_activation(model, patch, seen):
    mlp = model.model.layers[0].mlp
    patch.setitem(vars(mlp), "act_fn", functools.partial(spying(nn.functional.silu, seen)))


CHANGES = [
    *(wrap_a_module, swap_a_class, patch_forward, patch_call, patch_a_function, patch_a_helper_behind_a_decorator),
    *(mock_a_helper, run_edited_source, patch_torch, patch_torchs_attention, patch_the_cache),
    set_a_function_as_activation,
    *(pytest.param(change, marks=needs_transformers("4.57")) for change in (register_attention, register_a_mask)),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_users_code_runs_as_often_as_without_us(model, change):
    generate(model, steps=2)
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        change(model, patch, calls.append)
        generate(model, steps=3)
        with_us = len(calls)
        check_eager(model, "whose code a graph would not run again", steps=3)
    assert with_us >= 3 and len(calls) == 3 * with_us  # the third is the eager model's own run
    check_fast(model, steps=2)


def test_known_code_in_place_of_other_known_code_takes_a_new_graph(model, monkeypatch):
    generate(model, steps=2)
    monkeypatch.setattr(source_of(model), "rotate_half", torch.neg)
    check_fast(model, steps=3)
    assert len(kept_steps(model)) == 2


def test_a_setting_of_a_class_is_followed(model, monkeypatch):
    monkeypatch.setattr(kind := type(model.model.norm), "variance_epsilon", 1e-6, raising=False)
    del model.model.norm.variance_epsilon
    generate(model, steps=2)
    kind.variance_epsilon = 10.0
    check_fast(model, steps=2)


@pytest.mark.parametrize("option", ["logits_processor", "prefix_allowed_tokens_fn"])
def test_a_function_that_a_callback_patches_runs_from_the_next_step(model, monkeypatch, option):
    calls, own = [], type(model.model.norm).forward

    def patch_once(text):
        if text.shape[-1] == PROMPT.shape[1] + 1 and type(model.model.norm).forward is own:
            patch_forward(model, monkeypatch, calls.append)

    callbacks = {
        "logits_processor": [lambda text, scores: patch_once(text) or scores],
        "prefix_allowed_tokens_fn": lambda row, text: patch_once(text) or [5, 6],
    }
    generate(model, steps=4, **{option: callbacks[option]})
    assert len(calls) == 2 * 5  # steps, and norms


def test_patches_that_the_step_never_reaches_do_not_bar_the_graph(model, monkeypatch):
    monkeypatch.setattr(torch, "load", spying(torch.load, print))
    monkeypatch.setattr(type(model), "save_pretrained", spying(type(model).save_pretrained, print))
    if hasattr(functions := getattr(transformers.modeling_utils, "ALL_ATTENTION_FUNCTIONS", None), "_global_mapping"):
        monkeypatch.setitem(functions._global_mapping, "mine", spying(print, print))
    check_fast(model, steps=2)


def passing_on(self, function, types, args=(), kwargs=None):
    return function(*args, **kwargs or {})


@pytest.mark.parametrize(("base", "method"), [(TorchFunctionMode, "function"), (TorchDispatchMode, "dispatch")])
def test_a_mode_sees_every_step(model, base, method):
    generate(model, steps=2)
    with type("Watcher", (base,), {f"__torch_{method}__": passing_on})():
        check_eager(model, "Watcher is watching", steps=2)
    with torch.device(DEVICE):
        check_fast(model, steps=2)


@pytest.mark.parametrize("hidden", [slice(2, 8), slice(-1, None)])
def test_a_mask_that_is_edited_between_steps(model, monkeypatch, hidden):
    prepare = model.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def hiding(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        if inputs["attention_mask"].shape[1] > PROMPT.shape[1] + 1:
            inputs["attention_mask"] = inputs["attention_mask"].clone()
            inputs["attention_mask"][:, hidden] = 0
        return inputs

    monkeypatch.setattr(model, "prepare_inputs_for_generation", hiding)
    mask = torch.ones_like(PROMPT)
    mask[0, 0] = 0
    check_fast(model, attention_mask=mask)


def test_an_argument_that_is_no_tensor(model, monkeypatch):
    from compat_patches.graphs.guard import Uncapturable
    from compat_patches.patches.transformers.generation.inputs import batch_of

    given = {"input_ids": PROMPT[:1, :1], "position_ids": PROMPT[:1, :1], "weights": numpy.ones(3)}
    with pytest.raises(Uncapturable, match="weights, a ndarray"):
        batch_of(given, [4])


@pytest.mark.parametrize("number", [float, numpy.float32, torch.tensor])
def test_a_sweep_of_an_adapters_scale(model, number):
    peft = upstream("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
    for scale in (1.0, 8.0):
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.scaling["default"] = number(scale)
        out = generate(model, steps=3)
        assert_same_logits(out, eager_run(model, out))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "qwen3_next", "qwen2_vl", "falcon", "phi3", "gpt2"])
def test_a_familys_own_code_is_known(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family))
    code = ReachableCode(dict(model.named_modules()), [transformers.DynamicCache], {"sdpa", "eager"}, PACKAGES)
    assert code.is_current() and {"hidden_size", "training"} & code.names
