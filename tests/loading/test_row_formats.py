"""FP8, int8 and FP4, as each tool writes them: they load packed and right, and are saved as they were."""

import copy
import json
import pickle

import pytest
import torch
import transformers

from compat_patches.cli import main
from compat_patches.engine.settings import active
from compat_patches.layers.linear import PackedModule
from compat_patches.patches.probes.tiny import logits
from tests import writers
from tests.oracle import pack_stream
from tests.writers import E4M3, compressed_bytes, compressed_nvfp4, fp8, mixture, modelopt_nvfp4, named

from .checkpoints import ON_DISK, Checkpoint, make_with

LAYER = "model.layers.0.mlp.up_proj"
has_fp8 = pytest.mark.skipif(transformers.__version__ < "5" or torch.cuda.is_available(), reason="it cannot expand FP8")


def by_blocks_of_modelopt(weight):
    codes, scales, exact = writers.eight_bit(weight, (32, 32))
    return codes, scales[:, None, :, None], exact


def in_words_with_one_scale(weight):
    codes, scale, exact = writers.eight_bit(weight, dtype=torch.int8, scale_dtype=torch.float16)
    return pack_stream(codes.int() + 128, 8), scale.flatten(), exact


def deepseeks_fp4(weight):
    codes, scales, exact = writers.fp4(weight)
    return codes.view(torch.int8), scales, exact


MODELOPT_BLOCKS = named(by_blocks_of_modelopt, ("weight", "weight_scale"), {})
RULES = {
    LAYER: {"quant_algo": "FP8_PB_WO", "group_size": 32},
    "model.layers.0.self_attn.o_proj": {"quant_algo": "NVFP4"},
}
WRITERS = {
    "short last blocks": fp8((48, 96)),
    "by tensor": fp8(None, others={"activation_scale": 0.1}, activation_scheme="static"),
    "AutoFP8": fp8(None, "weight_scale", others={"input_scale": 0.1, "kv_scale": 0.2}, ignored_layers=["lm_head"]),
    "Mistral's names": fp8(None, "qscale_weight", torch.bfloat16, {"qscale_act": 0.1}),
    "mxfp8": fp8((1, 32), scale_dtype=torch.uint8, quant_method="mxfp8"),
    "DeepSeek V4": mixture(
        fp8(scales="scale", scale_dtype=torch.uint8, scale_fmt="ue8m0", expert_dtype="fp4"),
        named(deepseeks_fp4, ("weight", "scale"), {}),
        "mlp",
    ),
    "fbgemm": named(
        lambda weight: writers.eight_bit(weight, (1, None)),
        ("weight", "weight_scale"),
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
    ),
    "ModelOpt's mixture": mixture(
        modelopt_nvfp4(), MODELOPT_BLOCKS, "mlp", quant_algo="MIXED_PRECISION", quantized_layers=RULES
    ),
    "fp8 with NVFP4": mixture(fp8(), modelopt_nvfp4(), "mlp"),
    "blocks that are not square": compressed_bytes(strategy="block"),
    "int8 by group": compressed_bytes(torch.int8, "group"),
    "int8 by tensor": compressed_bytes(torch.int8, "tensor"),
    "int8 with zero points": compressed_bytes(torch.int8, "group", symmetric=False),
    "int8 with one zero point": compressed_bytes(torch.int8, "tensor", symmetric=False),
    "packed, by tensor": named(
        in_words_with_one_scale,
        ("weight_packed", "weight_scale"),
        writers.compressed_rows("pack-quantized", num_bits=8, type="int", strategy="tensor"),
    ),
    "NVFP4, FP8 and int4": mixture(
        mixture(compressed_nvfp4(), compressed_bytes(), "self_attn"),
        writers.compressed_tensors(),
        "down_proj",
        format="mixed-precision",
        config_groups={
            "a": compressed_nvfp4().settings["config_groups"]["group_0"],
            "b": {**compressed_bytes().settings["config_groups"]["group_0"], "targets": ["re:.*self_attn"]},
            "c": {**writers.compressed_tensors().settings["config_groups"]["group_0"], "targets": ["re:.*down_proj"]},
            "attention": {"targets": ["LlamaAttention"], "weights": None, "input_activations": {"num_bits": 8}},
        },
    ),
    "Quark": writers.quark(symmetric=False),
    "Quark's signed codes": writers.quark(symmetric=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_weights_are_exact_and_are_saved_as_they_were(name, tmp_path):
    exact = {}
    checkpoint = make_with(WRITERS[name], tmp_path / "model", exact=exact, num_hidden_layers=1)
    model = checkpoint.check(torch_dtype=torch.float32)
    for path, weight in exact.items():
        layer = model.get_submodule(path)
        assert isinstance(layer, PackedModule)
        torch.testing.assert_close(layer.weight.cpu().double(), weight, rtol=2e-7, atol=0)
    checkpoint.check_saving(checkpoint.load(), tmp_path / "saved")


@pytest.mark.parametrize("writer", [fp8(), modelopt_nvfp4()], ids=["fp8", "nvfp4"])
def test_copies_casts_and_offloading_keep_the_weights(writer, tmp_path):
    checkpoint = make_with(writer, tmp_path / "model")
    model = checkpoint.load()
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), checkpoint.load(device_map=ON_DISK)):
        checkpoint.check(other)
    checkpoint.check_saving(other, tmp_path / "offloaded")
    stored = {name: tensor.clone() for name, tensor in model.get_submodule(LAYER).state_dict().items()}
    layer = model.float().bfloat16().half().get_submodule(LAYER)
    assert all(tensor.tolist() == stored[name].tolist() for name, tensor in layer.state_dict().items())
    assert layer.weight.dtype is torch.float16


def test_the_files_tensors_load_in_place_and_a_compiled_model_agrees(tmp_path):
    torch.compiler.reset()  # earlier tests count towards its limit on recompilations
    checkpoint = make_with(mixture(fp8(), modelopt_nvfp4(), "mlp"), tmp_path, num_hidden_layers=1)
    model = checkpoint.load()
    model.get_submodule(LAYER).weight_codes.zero_()
    model.load_state_dict(checkpoint.tensors())
    checkpoint.check(model)
    for layer in (model.get_submodule(LAYER), model.model.layers[0].self_attn.q_proj):
        x = torch.randn(3, 64).to(model.device, model.dtype)
        torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_the_scales_of_the_kv_cache_are_kept_until_the_model_is_dense(tmp_path):
    checkpoint = make_with(fp8(), tmp_path / "model", ignore="k_proj")
    with checkpoint.editing_tensors() as tensors:
        for name in ("v_scale", "k_proj.k_scale", "v_proj.v_scale"):
            tensors |= {f"model.layers.{number}.self_attn.{name}": torch.tensor(0.123) for number in range(2)}
    checkpoint.check_saving(checkpoint.load(device_map=ON_DISK), tmp_path / "offloaded")
    checkpoint.check_saving(model := checkpoint.load(), tmp_path / "saved")
    assert not [name for name in model.dequantize().state_dict() if "scale" in name]


def test_modelopts_settings_in_their_own_file_alone(tmp_path):
    checkpoint = make_with(modelopt_nvfp4(), tmp_path / "model", num_hidden_layers=1)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (checkpoint.folder / "hf_quant_config.json").write_text(json.dumps(settings))
    with checkpoint.editing_config() as config:
        del config["quantization_config"]
    checkpoint.check_saving(checkpoint.check(), tmp_path / "saved")
    assert json.loads((tmp_path / "saved/hf_quant_config.json").read_text()) == settings


def nan_in(tensor, code=0x7F):
    tensor.view(torch.uint8)[-1, -1] = code
    return tensor


def test_nan_among_codes_that_stay_on_disk(tmp_path):
    checkpoint = make_with(fp8(), tmp_path / "model")
    with checkpoint.editing_tensors() as tensors:
        nan_in(tensors["model.layers.1.mlp.up_proj.weight"])
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        checkpoint.load(device_map=ON_DISK, offload_folder=tmp_path / "offload")


@pytest.mark.parametrize(
    ("writer", "changes", "error"),
    [
        (fp8(fmt="e5m2"), {}, "fmt is 'e5m2'"),
        (fp8(), {"weight": nan_in}, r"up_proj\.weight holds NaN"),
        (fp8(), {"weight": lambda codes: nan_in(codes, 0xFF)}, r"up_proj\.weight holds NaN"),
        (fp8(smoothing=True), {}, "smoothing is True"),
        (fp8(weight_block_size=[32]), {}, r"weight_block_size is \[32\]"),
        (fp8(weight_block_size=[16, 16]), {}, r"weight_scale_inv has shape \(2, 4\).*each 16 by 16"),
        (fp8(), {"weight": lambda codes: codes.to(torch.float8_e5m2)}, r"up_proj, weight is torch\.float8_e5m2"),
        (fp8(), {"weight_scale_inv": None}, r"up_proj\.weight_scale_inv is missing"),
        (fp8(), {"weight": None}, r"no place for .*up_proj\.weight_scale_inv"),
        (fp8(), {"weight_scale_inv": torch.zeros_like}, r"up_proj\.weight_scale_inv .* all zeros"),
        (fp8(), {"weight_zero_point": lambda _: torch.ones(1)}, "weight_zero_point"),
        (modelopt_nvfp4(), {"pre_quant_scale": lambda _: torch.ones(64)}, "does not: pre_quant_scale"),
        (modelopt_nvfp4(), {"weight_scale_2": None}, r"up_proj\.weight_scale_2 is missing"),
        (modelopt_nvfp4(), {"weight_scale": nan_in}, r"up_proj\.weight_scale .* holds NaN"),
        (modelopt_nvfp4(), {"weight_global_scale": lambda _: torch.ones(1)}, "does not: weight_scale_2"),
        (modelopt_nvfp4(quant_algo="W4A16_AWQ"), {}, "quant_algo is 'W4A16_AWQ'"),
        (compressed_bytes(), {"weight_zero_point": lambda _: torch.ones(128, 1).to(E4M3)}, "floats with zero points"),
        (writers.quark(False)._replace(settings={"quant_method": "awq", "pack_method": "order"}), {}, "pack_method is"),
    ],
)
def test_what_would_change_the_weights_is_refused_by_name(writer, changes, error, tmp_path):
    checkpoint = make_with(writer, tmp_path, num_hidden_layers=1)
    with checkpoint.editing_tensors() as tensors:
        for name, change in changes.items():
            old = tensors.pop(f"{LAYER}.{name}", None)
            tensors |= {f"{LAYER}.{name}": change(old)} if change else {}
    with pytest.raises(ValueError, match=error):
        checkpoint.load()
    assert main(["check", str(tmp_path)]) == 1


@pytest.mark.slow
@has_fp8
def test_a_caller_may_ask_for_transformers_own_layers_unless_they_would_be_wrong(tmp_path, monkeypatch):
    even, short = (make_with(fp8((size, size)), tmp_path / str(size), num_hidden_layers=1) for size in (32, 96))
    monkeypatch.setattr(active, "kernels", "upstream")
    assert type(even.check(torch_dtype=torch.float32).get_submodule(LAYER)) is torch.nn.Linear
    assert isinstance(short.check().get_submodule(LAYER), PackedModule)


@has_fp8
def test_transformers_reads_what_our_layers_have_no_place_for(tmp_path, capsys):
    checkpoint = make_with(fp8(), tmp_path, num_hidden_layers=1)
    with checkpoint.editing_tensors() as tensors:
        tensors |= {key.replace("up_proj", "spare"): t.clone() for key, t in tensors.items() if "up_proj" in key}
    assert type(checkpoint.check(torch_dtype=torch.float32).get_submodule(LAYER)) is torch.nn.Linear
    assert main(["check", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loader"] == "transformers"


@pytest.mark.skipif(not hasattr(transformers, "FineGrainedFP8Config"), reason="it has no FP8")
def test_a_caller_may_ask_for_dense_weights(tmp_path):
    checkpoint = make_with(fp8((48, 96)), tmp_path / "model", num_hidden_layers=1)
    request = transformers.FineGrainedFP8Config()
    request.dequantize = True
    model = checkpoint.check(quantization_config=request)
    assert model.get_submodule(LAYER).weight.requires_grad
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(Checkpoint(tmp_path / "saved", None).load()), logits(model))
