import copy
import sys
import types

import pytest
import torch

import compat_patches
from compat_patches.engine.versions import is_at_least

from ..processes import run_python
from ..stand_in_gpus import on_stand_in_gpus
from .libraries import upstream
from .quantizers import assert_same_tensors, quantize_with_awq, quantize_with_gptq
from .tiny_models import tiny_model

PATCH = "transformers.rotary-device"
TWO_DEVICES = "Expected all tensors to be on the same device"

SHORT = {"max_position_embeddings": 16}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [3.0] * 16}
MODELS = {
    **{family: (family, {}) for family in ("llama", "qwen2", "cohere", "gemma2", "gpt_neox", "phi3")},
    "mixtral": ("mixtral", {**SHORT, "num_local_experts": 2}),  # cached cos and sin, up to transformers 4.47
    "dynamic": ("llama", {**SHORT, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "longrope": ("phi3", {"original_max_position_embeddings": 16, "rope_scaling": LONGROPE}),
}
LENGTHS = (8, 24, 8)  # within the original context, grown beyond it, and reset

REMOTE_ROTARY = """
import torch

class HomeMadeRotaryEmbedding(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", torch.linspace(1, 0.01, 4), persistent=False)

    def forward(self, x, position_ids):
        return (position_ids[..., None] * self.inv_freq).cos().to(x.dtype)
"""
REMOTE_MODEL = """
from transformers import PretrainedConfig, PreTrainedModel
from .rope import HomeMadeRotaryEmbedding

class HomeMadeConfig(PretrainedConfig):
    model_type = "home_made"

class DoubledRope(HomeMadeRotaryEmbedding):
    def forward(self, x, position_ids):
        return (2 * position_ids[..., None] * self.inv_freq).cos()

class HomeMadeModel(PreTrainedModel):
    config_class = HomeMadeConfig

    def __init__(self, config):
        super().__init__(config)
        self.imported, self.rotary = HomeMadeRotaryEmbedding(), DoubledRope()

    def forward(self, x, position_ids):
        return self.imported(x, position_ids) * self.rotary(x, position_ids)
"""
REMOTE_CONFIG = """
{"model_type": "home_made",
 "auto_map": {"AutoConfig": "modeling.HomeMadeConfig", "AutoModel": "modeling.HomeMadeModel"}}
"""
POSITIONS_ONLY = """
import torch

class VisionRotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.rand(6, 4))

    def forward(self, positions):
        return self.table[positions]
"""
ODD_CLASSES = """
import torch

RotaryPair = tuple[int, int]

class StaticRotary(torch.nn.Module):
    forward = staticmethod(lambda x: 2 * x)

class BuiltInRotary(torch.nn.Module):
    forward = torch.abs
"""


def build(name):
    family, settings = MODELS[name]
    torch.manual_seed(0)
    return tiny_model(family, **copy.deepcopy(settings))


def rotary_modules(model):
    return [module for module in model.modules() if "Rotary" in type(module).__name__]


def logits(model):
    tokens = torch.arange(3, 3 + max(LENGTHS))[None].to(model.device)
    with torch.no_grad():
        return [model(tokens[:, :length], use_cache=False).logits.cpu() for length in LENGTHS]


def with_rotary_on_cpu(name):
    model = build(name).to("cuda:1")
    assert [module.cpu() for module in rotary_modules(model)]
    return model


def remote_module(monkeypatch, source):
    module = types.ModuleType("transformers_modules.home_made_here")
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    compat_patches.apply()
    return module


@on_stand_in_gpus
def test_rotary_left_on_the_cpu_fails_without_the_patch(patches):
    if is_at_least("transformers", "4.50"):
        pytest.skip("from transformers 4.50 these families move their frequencies, and only the positions fail")
    patches(COMPAT_PATCHES_DISABLE=PATCH)
    for name in MODELS.keys() - {"longrope"}:  # which makes its frequencies anew for each input
        with pytest.raises(RuntimeError, match=TWO_DEVICES):
            logits(with_rotary_on_cpu(name))


@on_stand_in_gpus
def test_positions_on_another_device_fail_without_the_patch(patches):
    patches(COMPAT_PATCHES_DISABLE=PATCH)
    for name in MODELS.keys() - {"mixtral"}:  # whose cached form is not given the positions
        rotary = rotary_modules(build(name).to("cuda:1"))[-1]
        with pytest.raises(RuntimeError, match=TWO_DEVICES):
            rotary(torch.ones(1, 2, 4, 32, device="cuda:1"), torch.arange(4, device="cuda:0")[None])


@on_stand_in_gpus
def test_logits_are_those_of_an_unpatched_model_on_one_device(patches):
    patches(COMPAT_PATCHES_DISABLE=PATCH)
    # transformers 5 has other MoE kernels for a GPU. On 4, dynamic scaling does not survive the move unpatched.
    want = {name: logits(build(name).to("cuda:1" if name == "mixtral" else "cpu")) for name in MODELS}
    patches(COMPAT_PATCHES_DISABLE="")
    for name in MODELS:
        assert all(map(torch.equal, logits(with_rotary_on_cpu(name)), want[name])), name


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"mixtral"}))
@on_stand_in_gpus
def test_positions_follow_the_input(name):
    x, positions = torch.ones(1, 2, 4, 32), torch.arange(4)[None]
    rotary = rotary_modules(build(name))[-1]
    want = rotary(x, positions)
    by_position = rotary(x.to("cuda:1"), positions.to("cuda:0"))
    by_keyword = rotary(x=x.to("cuda:0"), position_ids=positions)
    for got, device in ((by_position, "cuda:1"), (by_keyword, "cuda:0")):
        assert [part.device for part in got] == [torch.device(device)] * 2
        assert all(torch.equal(part.cpu(), wanted) for part, wanted in zip(got, want))


@on_stand_in_gpus
def test_tables_moved_in_inference_mode_can_be_trained_with():
    rotary = rotary_modules(build("llama"))[-1]
    with torch.inference_mode():
        rotary(torch.ones(1, 4, 32, device="cuda:1"), torch.arange(4)[None])
    assert rotary.inv_freq.device == torch.device("cuda:1")
    assert not rotary.inv_freq.is_inference()


@on_stand_in_gpus
def test_remote_code_is_patched_also_when_it_is_loaded_again(patches, tmp_path):
    transformers = upstream("transformers")
    folder = tmp_path / "home_made"
    folder.mkdir()
    (folder / "rope.py").write_text(REMOTE_ROTARY)
    (folder / "modeling.py").write_text(REMOTE_MODEL)
    (folder / "config.json").write_text(REMOTE_CONFIG)
    x, positions = torch.ones(1, 3, 4), torch.arange(3)[None]

    def load():
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
        return transformers.AutoModel.from_config(config, trust_remote_code=True)

    first = load()
    want = first(x, positions)
    reloaded = transformers.dynamic_module_utils.get_class_from_dynamic_module(
        "modeling.HomeMadeModel", folder, force_download=True
    )(first.config)
    assert type(reloaded.rotary) is not type(first.rotary)
    for model in (first, reloaded):
        assert torch.equal(model(x.to("cuda:1"), positions.to("cuda:1")).cpu(), want)

    patches(COMPAT_PATCHES_DISABLE=PATCH)
    with pytest.raises(RuntimeError, match=TWO_DEVICES):
        load()(x.to("cuda:1"), positions.to("cuda:1"))


@on_stand_in_gpus
def test_vision_rotary_that_is_given_no_activations_stays_where_it_is(patches):
    if is_at_least("transformers", "5.0"):
        pytest.skip("it takes activations in later releases")
    module = upstream("transformers.models.qwen2_vl.modeling_qwen2_vl").VisionRotaryEmbedding(8).to("cuda:1")
    got = [module(size) for size in (5, torch.tensor(5))]
    patches(COMPAT_PATCHES_DISABLE=PATCH)
    assert all(torch.equal(table, module(5)) for table in got)


@on_stand_in_gpus
def test_rotary_that_is_given_only_positions_stays_where_it_is(monkeypatch):
    module = remote_module(monkeypatch, POSITIONS_ONLY).VisionRotary().to("cuda:1")
    assert module(torch.arange(6).view(3, 2)).device == torch.device("cuda:1")


@on_stand_in_gpus
def test_odd_classes_do_not_cost_their_neighbours_the_patch(monkeypatch):
    module = remote_module(monkeypatch, ODD_CLASSES + REMOTE_ROTARY)
    assert module.StaticRotary()(torch.ones(2, 2)).sum() == 8
    assert module.BuiltInRotary()(-torch.ones(2, 2)).sum() == 4
    out = module.HomeMadeRotaryEmbedding()(torch.ones(1, 3, 4, device="cuda:1"), torch.arange(3)[None])
    assert out.device == torch.device("cuda:1")


def test_remote_code_without_a_rotary_costs_no_import_of_torch():
    script = (
        "import sys, types; sys.modules['transformers_modules.words'] = types.ModuleType('transformers_modules.words');"
        "import compat_patches; print('torch' in sys.modules)"
    )
    assert run_python("-c", script).stdout.strip() == "False"


def test_compiled_equals_eager(patches):
    rotary = rotary_modules(build("llama"))[-1]
    x, positions = torch.ones(1, 4, 32), torch.arange(4)[None]
    compiled = torch.compile(rotary, backend="eager", fullgraph=True)
    assert all(map(torch.equal, compiled(x, positions), rotary(x, positions)))


def check_gptq_loop(patches):
    model, tokens = tiny_model("llama").half(), torch.randint(3, 64, (4, 32))
    got = quantize_with_gptq(model, tokens)
    patches(COMPAT_PATCHES_DISABLE=PATCH)
    if not is_at_least("transformers", "4.50"):  # whose own fix is enough for this loop
        with pytest.raises(RuntimeError, match=TWO_DEVICES):
            quantize_with_gptq(model, tokens)
    model.model.rotary_emb.to("cuda:0")
    assert_same_tensors(got, quantize_with_gptq(model, tokens))


def check_awq_loop(patches, folder, gpus):
    if is_at_least("transformers", "4.48"):
        pytest.skip("AutoAWQ's loop fails for other reasons on later releases of transformers")
    model = tiny_model("llama").half()
    got = quantize_with_awq(model, folder, gpus)
    patches(COMPAT_PATCHES_DISABLE=PATCH)
    assert_same_tensors(got, quantize_with_awq(model, folder, gpus=1))
    if gpus > 1:
        with pytest.raises(RuntimeError, match=TWO_DEVICES):
            quantize_with_awq(model, folder, gpus)


@pytest.mark.slow
@on_stand_in_gpus
def test_gptq_quantizes_a_model_on_the_cpu(patches):
    check_gptq_loop(patches)


@pytest.mark.slow
@on_stand_in_gpus
def test_awq_quantizes_over_two_gpus(patches, tmp_path):
    check_awq_loop(patches, tmp_path, gpus=2)


@pytest.mark.gpu
def test_gptq_quantizes_a_model_on_the_cpu_with_a_real_gpu(patches):
    check_gptq_loop(patches)


@pytest.mark.gpu
def test_awq_quantizes_as_before_on_one_real_gpu(patches, tmp_path):
    check_awq_loop(patches, tmp_path, gpus=1)


@pytest.mark.two_gpus
def test_awq_quantizes_over_two_real_gpus(patches, tmp_path):
    check_awq_loop(patches, tmp_path, gpus=2)
