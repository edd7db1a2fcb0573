"""Checkpoints as they are published, and the ways in which users load them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import compat_patches
from compat_patches.patches.probes.tiny import TOKENS, tiny_tokenizer
from tests.oracle import random_weight

from .checkpoints import DEVICE, make


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_shards(checkpoint, suffix):
    if suffix == "bin" and transformers.__version__ >= "4.52" and torch.__version__ < "2.6":
        pytest.skip("transformers refuses pickles on this torch")
    checkpoint.shard(suffix)
    checkpoint.check()


@pytest.mark.parametrize("name", ["gptq_model-4bit-32g.safetensors", "gptq_model-4bit-32g.bin", "any.safetensors"])
def test_auto_gptqs_file_names_and_no_metadata(name, tmp_path):
    checkpoint = make(tmp_path, "gptq")
    tensors = checkpoint.tensors()
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / name) if name.endswith(".bin") else save_file(tensors, tmp_path / name)
    checkpoint.check()


@pytest.mark.parametrize(
    ("method", "file", "settings"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", None, {"quant_method": "AWQ", "bits": 4, "group_size": 32, "version": "GEMM"}),
        ("gptq", None, {"Quant_Method": "GPTQ", "wbits": 4, "groupsize": 32}),
    ],
)
def test_settings_in_any_file_and_spelling(checkpoint, file, settings):
    with checkpoint.editing_config() as config:
        del config["quantization_config"]
        if file is None:
            config["quantization_config"] = settings
        else:  # as an editor on Windows saves it
            (checkpoint.folder / file).write_bytes(
                json.dumps(settings, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
            )
    checkpoint.check()


def test_a_layer_left_dense_without_the_config_saying_so(checkpoint, tmp_path):
    layer = "model.layers.0.mlp.down_proj"
    with checkpoint.editing_tensors() as tensors:
        dense = checkpoint.load().get_submodule(layer)(torch.eye(128, device=DEVICE).half()).T.contiguous().cpu()
        for key in [key for key in tensors if key.startswith(layer)]:
            del tensors[key]
        tensors[f"{layer}.weight"] = dense
    assert type(checkpoint.check().get_submodule(layer)) is torch.nn.Linear


def test_of_tied_embeddings_only_the_head_was_saved(method, tmp_path):
    checkpoint = make(tmp_path, method, tie_word_embeddings=True)
    with checkpoint.editing_tensors() as tensors:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    checkpoint.check()


@pytest.mark.parametrize("options", [{"bits": 8, "act_order": True}, {"bits": 3}, {"bits": 2, "v2": True}])
def test_other_gptq_settings(options, tmp_path):
    checkpoint, exact = make(tmp_path, "gptq", num_hidden_layers=1), {}
    with checkpoint.editing_tensors() as tensors:
        for layer in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
            weight = random_weight(
                "gptq", len(tensors[f"{layer}.g_idx"]), tensors[f"{layer}.scales"].shape[1], 32, **options
            )
            tensors.update(zip((f"{layer}.{name}" for name in ("qweight", "scales", "qzeros", "g_idx")), weight[1:5]))
            exact[layer] = weight.dense
    with checkpoint.editing_config() as config:
        packing = "gptq_v2" if "v2" in options else "gptq"
        config["quantization_config"].update(
            bits=options["bits"], desc_act="act_order" in options, checkpoint_format=packing
        )
    model = checkpoint.load()
    for layer, dense in exact.items():
        got = model.get_submodule(layer)(torch.eye(len(dense), device=DEVICE).half())
        torch.testing.assert_close(got.double().cpu(), dense, atol=1e-4, rtol=2e-3)


def test_a_config_that_transformers_5_saved(method, tmp_path):
    checkpoint = make(tmp_path, method, rope_theta=50.0)
    with checkpoint.editing_config() as config:
        for key in ("rope_theta", "rope_scaling", "torch_dtype"):
            config.pop(key, None)
        config.update(rope_parameters={"rope_type": "default", "rope_theta": 50.0}, dtype="float16")
    assert checkpoint.check().dtype == torch.float16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_dtypes_leave_the_scales_as_they_are(dtype, tmp_path):
    checkpoint, key = make(tmp_path, "awq"), "model.layers.0.mlp.up_proj.scales"
    with checkpoint.editing_config() as config:  # which only our loader reads
        (tmp_path / "quant_config.json").write_text(json.dumps(config.pop("quantization_config")))
    model = checkpoint.check(torch_dtype=dtype, limit=0.04)
    assert model.lm_head.weight.dtype == dtype
    assert torch.equal(model.state_dict()[key].cpu(), checkpoint.tensors()[key])


def test_no_options_at_all(checkpoint):
    checkpoint.check(transformers.LlamaForCausalLM.from_pretrained(str(checkpoint.folder)).to(DEVICE))


@pytest.mark.parametrize(
    "second",
    ["disk", pytest.param("cpu", marks=pytest.mark.gpu), pytest.param(1, marks=pytest.mark.two_gpus)],
)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_split_and_offloaded(second, family, method, tmp_path):
    checkpoint, first = make(tmp_path / "model", method, family), 0 if torch.cuda.is_available() else "cpu"
    parts = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    device_map = {**dict.fromkeys(parts, first), "model.layers.1": second}
    checkpoint.check(device_map=device_map, offload_folder=tmp_path / "offload")


def test_pipeline(checkpoint):
    tiny_tokenizer().save_pretrained(checkpoint.folder)
    generate = transformers.pipeline("text-generation", str(checkpoint.folder), device_map="auto", torch_dtype="auto")
    checkpoint.check(generate.model)
    assert generate("ab", max_new_tokens=2)[0]["generated_text"].startswith("ab")


def test_the_base_model_and_a_classifier(checkpoint):
    options = {"torch_dtype": "auto", "device_map": DEVICE}
    with torch.no_grad():
        want = checkpoint.load().model(TOKENS.to(DEVICE))[0]
        for kind in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
            assert torch.equal(
                kind.from_pretrained(checkpoint.folder, **options).base_model(TOKENS.to(DEVICE))[0], want
            )


def test_the_folder_is_only_read_and_the_report_names_the_route(checkpoint):
    def contents():
        return {path: path.read_bytes() for path in checkpoint.folder.iterdir()}

    before = contents()
    checkpoint.check()
    assert contents() == before
    reason = next(status.reason for status in compat_patches.status() if status.id == "transformers.load-quantized")
    assert f"loader read {checkpoint.folder}" in reason


def test_saving_over_the_folder_that_was_loaded(checkpoint):
    model = checkpoint.load()
    model.save_pretrained(checkpoint.folder)
    checkpoint.check(model)
    checkpoint.check()
