"""Which loader takes a call, and that a dense model's load is left as it is."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from compat_patches.engine.settings import active
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.patches.probes.tiny import logit_error, logits, tiny_model
from compat_patches.patches.transformers.loading import attempt, route, upstream
from tests.writers import gptq

from .checkpoints import make, make_with


@pytest.fixture
def attempts(monkeypatch):
    """Whether each run of transformers' `from_pretrained` had our quantizer. Upstream is asked for, and can run."""
    runs, run = [], attempt.Attempt.run
    monkeypatch.setattr(attempt.Attempt, "run", lambda self, load: runs.append(bool(self.quantizer)) or run(self, load))
    monkeypatch.setattr(route, "missing_requirement", lambda method: None)
    monkeypatch.setattr(upstream, "missing_requirement", lambda method: None)
    monkeypatch.setattr(active, "kernels", "upstream")
    return runs


@pytest.fixture
def dense(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["dense routers", "file name", "settings elsewhere"])
def test_what_upstream_would_misread_goes_straight_to_ours(obstacle, attempts, tmp_path):
    checkpoint = make(tmp_path, "gptq", "mixtral" if obstacle == "dense routers" else "llama")
    if obstacle == "file name":
        (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    if obstacle == "settings elsewhere":
        with checkpoint.editing_config() as config:
            (tmp_path / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    attempts.clear()
    checkpoint.check()
    assert attempts == [True]


def test_a_zero_point_of_0_goes_straight_to_ours(attempts, tmp_path):
    checkpoint = make_with(gptq(), tmp_path, num_hidden_layers=1)
    attempts.clear()
    checkpoint.check()
    assert attempts == [True]


@pytest.mark.parametrize(
    ("kernels", "asked", "accelerator", "is_ours"),
    [
        ("auto", None, None, True),
        ("auto", {"backend": "autoawq", "exllama_config": {"version": 1}}, None, True),
        ("auto", {"backend": "marlin"}, None, False),
        ("auto", {"exllama_config": {"version": 2}}, None, False),
        ("auto", {"do_fuse": True}, None, False),
        ("auto", None, "xpu", False),
        ("triton", {"backend": "marlin"}, "xpu", True),
        ("upstream", None, None, False),
    ],
)
def test_whose_loader_goes_first(kernels, asked, accelerator, is_ours, checkpoint, method, attempts, monkeypatch):
    """Running out of memory ends the load, and is not tried again."""

    def load(**options):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(active, "kernels", kernels)
    monkeypatch.setattr(upstream, "_accelerator", lambda: accelerator and torch.device(accelerator))
    attempts.clear()
    with pytest.raises(torch.cuda.OutOfMemoryError):
        route.route(load, checkpoint.folder, {"quantization_config": asked and {"quant_method": method, **asked}})
    assert attempts == [is_ours]


def test_upstreams_own_layers_on_request(checkpoint, method, patches):
    if reason := upstream.missing_requirement(method):
        pytest.skip(f"transformers' loader cannot run here: {reason}")
    assert isinstance(checkpoint.check().model.layers[0].mlp.up_proj, QuantizedLinear)
    patches(COMPAT_PATCHES_KERNELS="upstream")
    assert not isinstance(checkpoint.check().model.layers[0].mlp.up_proj, QuantizedLinear)


@pytest.mark.parametrize("names", [["qweight"], ["qweight", "qzeros", "scales"], ["B", "s"]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_dense_checkpoint_may_have_spare_tensors_of_any_name(names, dtype, dense):
    tensors = {key: tensor.clone() for key, tensor in load_file(dense / "model.safetensors").items()}
    tensors.update({f"pooler.{name}": torch.ones(4, 4, dtype=dtype) for name in names})
    save_file(tensors, dense / "model.safetensors", {"format": "pt"})
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(dense)), logits(tiny_model()))


@pytest.mark.parametrize("file", ["quant_config.json", "quantize_config.json"])
@pytest.mark.parametrize("text", ["[1]", "{", "", '{"bits": 4, "group_size": 128}', '{"quant_method": ["awq"]}'])
def test_a_stray_settings_file_changes_nothing_for_a_dense_model(file, text, dense):
    (dense / file).write_text(text)
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(dense)), logits(tiny_model()))
    with pytest.raises(TypeError, match="no_such_option"):
        transformers.AutoModelForCausalLM.from_pretrained(dense, no_such_option=1)
    (dense / "model.safetensors").unlink()
    with pytest.raises(OSError, match="no file named"):
        transformers.LlamaForCausalLM.from_pretrained(dense)


def test_the_check_of_logits_sees_one_wrong_sequence_and_one_zeroed_expert(tmp_path):
    checkpoint = make(tmp_path, "awq", "mixtral")
    model = checkpoint.check()
    half_noise = torch.stack([checkpoint.expected[0], torch.randn_like(checkpoint.expected[1])])
    assert logit_error(half_noise, checkpoint.expected) > 0.02
    for layer in [layer for name, layer in model.named_modules() if name.endswith(".w2")]:
        kept = layer.scales
        layer.scales = torch.zeros_like(kept)
        assert logit_error(logits(model), checkpoint.expected) > 0.02
        layer.scales = kept
