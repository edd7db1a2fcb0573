"""Models beyond a plain decoder from our loader on one GPU."""

import os

import pytest
import torch
import transformers

from compat_patches.kernels.device import gpu_info
from compat_patches.patches.probes import tiny
from compat_patches.patches.transformers.generation.frontend import TransformersFrontend
from tests.loading.checkpoints import DEVICE
from tests.quantizing.libraries import Awq, Gptq

from .runs import (
    PROMPT,
    assert_same_logits,
    check_eager,
    check_fast,
    eager_run,
    generate,
    last_step,
    load,
    needs_transformers,
)

_DEEPSEEK = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_WIDE_HEADS_AND_SHARED_KEYS = {
    "layer_types": 2 * ["sliding_attention", "full_attention"],
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 12,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 32,
    "initializer_range": 0.02,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("glm4_moe", _DEEPSEEK),
        pytest.param("qwen3_next", LINEAR_ATTENTION, marks=needs_transformers("5.17")),
        pytest.param("gemma4_text", _WIDE_HEADS_AND_SHARED_KEYS, marks=needs_transformers("5.17")),
        pytest.param("lfm2", {"layer_types": ["conv", "full_attention"]}, marks=needs_transformers("5.17")),
    ],
)
def test_other_routers_and_hybrid_caches(tmp_path, family, settings):
    model = load(tmp_path, family, **settings)
    is_before_ampere = gpu_info(torch.device(DEVICE)).capability < (8, 0)
    limit = 0.015 if family == "gemma4_text" and is_before_ampere else 0.01  # there it is just over 1% off
    check_fast(model, limit=limit)
    check_fast(model, PROMPT[:, 3:8], steps=3, limit=limit)


@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_a_family_without_such_attention_runs_eagerly(tmp_path, family):
    check_eager(load(tmp_path, family), " ran eagerly", steps=3)


@needs_transformers("5.27")  # on 4, its cache is not one that a graph could use
def test_recurrent_gemma_runs_eagerly(tmp_path):
    check_eager(load(tmp_path, "recurrent_gemma", num_hidden_layers=4, lru_width=64), "state outside its cache")


@pytest.fixture
def as_the_familys_own(monkeypatch):
    """This file's code counts as that which comes with a checkpoint."""
    packages = TransformersFrontend.packages
    monkeypatch.setattr(TransformersFrontend, "packages", packages._replace(trusted=(*packages.trusted, "tests")))


def assign_attribute(module):
    module.attribute = module.attribute + 0.25
    return module.attribute


def assign_buffer(module):
    module.buffer = module.buffer + 0.25
    return module.buffer


def write_into_view(module):
    module.buffer[0] += 0.25
    return module.buffer


def count(module):
    module.number += 0.25
    return module.number


def append(module):
    module.history.append(0)
    return 1 + len(module.history) / 4


class Drifting(torch.nn.Module):
    """Scales its input by what `advance` returns."""

    def __init__(self, advance):
        super().__init__()
        self.advance, self.attribute, self.number = advance, torch.ones(1, device=DEVICE).half(), 1.0
        self.history = []
        self.register_buffer("buffer", self.attribute.clone())

    def forward(self, x):
        return x * self.advance(self)


@pytest.mark.parametrize("advance", [assign_attribute, assign_buffer, write_into_view, count, append])
def test_state_outside_the_cache_advances_once_a_step(model, advance, as_the_familys_own):
    model.model.norm = Drifting(advance)
    out = generate(model)
    assert "it keeps state outside its cache, in model.norm." in last_step()
    model.model.norm = Drifting(advance)
    assert_same_logits(out, eager_run(model, out))


def test_a_tensor_that_is_only_recorded_is_no_state(model, as_the_familys_own):
    def record(module):
        module.attribute = module.buffer * 2
        return module.attribute

    model.model.norm = Drifting(record)
    check_fast(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_dtypes(tmp_path, dtype):
    if dtype is torch.bfloat16 and not gpu_info(PROMPT.device).converts_bfloat16:
        pytest.skip("this release of Triton has no bf16 on this card")
    check_fast(load(tmp_path, method="gptq", options={"torch_dtype": dtype}), limit=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("library", [Awq, Gptq])
def test_from_quantized(tmp_path, library):
    tiny.write_checkpoint(tmp_path, library.name)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": false}')
    check_fast(library().load(tmp_path))


@needs_transformers("4.48")  # before, LLaVA counts its image tokens on the host in every step
def test_a_vision_models_text_steps(tmp_path):
    text = tiny.tiny_model("llama").config
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    image = {"image_token_index": 127, "image_seq_length": 4, "vision_feature_layer": -1}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, **image)
    model = transformers.LlavaForConditionalGeneration(config).to(DEVICE).half().eval()
    packed = load(tmp_path, num_key_value_heads=2)
    language = model.language_model if hasattr(model, "language_model") else model.model.language_model
    for own, layer in zip(getattr(language, "model", language).layers, packed.model.layers):
        own.mlp = layer.mlp
    prompt = torch.cat([torch.full_like(PROMPT[:, :4], 127), PROMPT], 1)
    pixels = torch.randn(len(prompt), 3, 8, 8, device=DEVICE).half()
    check_fast(model, prompt, pixel_values=pixels, suppress_tokens=[127])


@pytest.mark.two_gpus
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_model_split_over_two_gpus(tmp_path, family, route):
    places = {"model.embed_tokens": 0, "model.layers.0": 0, "model.layers.1": 1, "model.layers.2": 1, "model.norm": 1}
    places |= {"model.rotary_emb": 1, "lm_head": 1}
    model = load(tmp_path, family, options={"device_map": places}, num_hidden_layers=3)
    check_fast(model)
    check_fast(model, PROMPT[:, 4:])


@pytest.mark.gpu
@needs_transformers("5.0")
def test_a_static_cache_is_compiled(model, request):
    from torch._dynamo.utils import counters

    if request.config.getoption("--as-card", None):
        pytest.skip("inductor's own processes would compile for the older GPU itself")
    before = counters["stats"]["unique_graphs"]
    out = generate(model, cache_implementation="static")
    assert counters["stats"]["unique_graphs"] > before
    assert_same_logits(out, eager_run(model, out))


@pytest.mark.gpu
def test_real_weights_over_200_steps(route):
    if not (folder := os.environ.get("TEST_PACKED_MODEL")):
        pytest.skip("TEST_PACKED_MODEL does not name a 4-bit checkpoint of a trained model")
    model, precise = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=dtype, device_map=DEVICE)
        for dtype in (torch.float16, torch.float32)
    )
    torch.manual_seed(0)
    # A trained model's own float16 is over 1% off at some tokens, so float32 says which of the two is nearer.
    out = check_fast(model, PROMPT + 1000, steps=200, limit=0.02, do_sample=True)
    runs = out, eager_run(model, out, PROMPT + 1000), eager_run(precise, out, PROMPT + 1000)
    got, eager, exact = (torch.stack(each.logits).float() for each in runs)
    for expected in (eager, exact):
        assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.02
    assert (got - exact).norm() < 1.25 * (eager - exact).norm()
