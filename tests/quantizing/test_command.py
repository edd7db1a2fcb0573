"""`compat-patches quantize`, checked against an independent reading of what it writes."""

import gc
import json
import os
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from compat_patches.patches.probes.gptq_config import TEXTS
from compat_patches.patches.probes.tiny import assert_logits, logits, tiny_model, tiny_tokenizer, write_checkpoint
from compat_patches.patches.transformers.quantizing import sequential
from tests.commands.conftest import command  # noqa: F401
from tests.generation.any_family import dense_model
from tests.patches.libraries import upstream
from tests.processes import ROOT, in_fresh_process

from .libraries import dense_tensors, oracle_logits

pytestmark = pytest.mark.usefixtures("quick")

AUTO = transformers.AutoModelForCausalLM
ALONE = {"COMPAT_PATCHES": "0", "TORCHDYNAMO_DISABLE": "1"}  # gptqmodel would compile for a minute


@pytest.fixture
def quantize(command, tmp_path):  # noqa: F811
    def run(model, *options, output="packed", exit_code=0):
        result = command("quantize", *map(str, (model, tmp_path / output, *options)))
        assert result.returncode == exit_code, result.stderr
        result.stderr = " ".join(result.stderr.split())
        return result

    return run


@pytest.fixture
def saved(tmp_path):
    def save(family="llama", **settings):
        model = tiny_model(family, **settings)
        model.get_input_embeddings().weight.data[:, ::8] *= 10
        for part in (model, tiny_tokenizer()):
            part.save_pretrained(tmp_path / "dense")
        return tmp_path / "dense"

    return save


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data.txt").write_text("".join(TEXTS), newline="")
    return tmp_path / "data.txt"


def load(folder):
    return AUTO.from_pretrained(folder, torch_dtype=torch.float32)


def settings_in(folder):
    return json.loads((folder / "config.json").read_bytes())["quantization_config"]


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen2_moe"])
def test_the_output_is_a_whole_model_near_the_dense_one(family, quantize, saved, tmp_path):
    dense = saved(family)
    before = {file: file.read_bytes() for file in dense.iterdir()}
    result = quantize(dense, "--bits", 8)
    assert "Rounding to nearest" in result.stderr
    expected = oracle_logits(tmp_path / "packed", tmp_path / "unpacked")
    assert_logits(expected, logits(load(dense)), "the output", 0.06)
    assert_logits(logits(load(tmp_path / "packed")), expected, "the loaded output")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "packed").get_vocab() == tiny_tokenizer().get_vocab()
    assert before == {file: file.read_bytes() for file in dense.iterdir()}
    assert not list((tmp_path / "packed").glob(".*"))


@pytest.mark.skipif(bool(os.environ.keys() & {"TQDM_DISABLE", "HF_HUB_DISABLE_PROGRESS_BARS"}), reason="bars are off")
def test_a_bar_counts_the_blocks(quantize, saved):
    assert "Quantizing model.layers: 100%" in quantize(saved()).stderr


def test_gpt_oss_is_cut_as_gptqmodel_cuts_it(quantize, saved, tmp_path):
    if transformers.__version__ < "5":
        pytest.skip("its experts stay dense on transformers 4")
    dense = saved("gpt_oss")
    quantize(dense, "--bits", 8)
    assert_logits(logits(load(tmp_path / "packed")), logits(load(dense)), "the output", 0.06)
    fused = load_file(dense / "model.safetensors")["model.layers.0.mlp.experts.gate_up_proj"][2]
    gate = dense_tensors(tmp_path / "packed")[0]["model.layers.0.mlp.experts.2.gate_proj.weight"]
    assert error(gate, fused.T.chunk(2)[0]) < 0.02


@pytest.mark.parametrize("name", ["gptqmodel-gpt-oss", "llm-compressor-moe"])
def test_a_packed_model_loses_the_peculiarities_of_its_files(name, quantize, tmp_path):
    source = ROOT / "tests/data/checkpoints" / name
    if json.loads((source / "config.json").read_bytes())["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    assert "quantized already" in quantize(source, "--bits", 8).stderr
    assert_logits(logits(load(tmp_path / "packed")), logits(load(source)), "the output", 0.06)


def test_data_gives_a_better_model(quantize, saved, data, tmp_path):
    dense = saved()
    quantize(dense, output="rounded")
    assert "Calibrating with GPTQ on 48 tokens" in quantize(dense, "--data", data).stderr
    rounded, calibrated = (error(logits(load(tmp_path / name)), logits(load(dense))) for name in ("rounded", "packed"))
    assert calibrated < 0.8 * rounded


def test_the_settings_are_those_that_vllm_accepts(quantize, saved, tmp_path):
    """Its GPTQ loader needs these four keys, symmetric codes, and one of Marlin's group sizes."""
    result = quantize(saved(hidden_size=192, intermediate_size=100))
    settings = settings_in(tmp_path / "packed")
    assert [settings[key] for key in ("quant_method", "bits", "group_size", "desc_act", "sym")] == [
        *("gptq", 4, 64, False, True)
    ]
    assert settings["modules_in_block_to_quantize"] == [[f"self_attn.{name}_proj" for name in "qkvo"]]
    assert "6 layers, such as model.layers.0.mlp.gate_proj, stay dense" in result.stdout


def load_with_gptqmodel(folder, file):
    import gptqmodel

    torch.save(logits(gptqmodel.GPTQModel.load(folder, device="cpu", backend="torch").model), file)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 3])
def test_gptqmodel_reads_it(bits, quantize, saved, data, tmp_path):
    upstream("gptqmodel")
    quantize(saved(), "--data", data, "--bits", bits)
    in_fresh_process(load_with_gptqmodel, str(tmp_path / "packed"), str(tmp_path / "logits"), **ALONE)
    expected = oracle_logits(tmp_path / "packed", tmp_path / "unpacked")
    assert_logits(torch.load(tmp_path / "logits"), expected, "gptqmodel's model", 0.06)


ADAPTERS = {
    "all-linear": {"target_modules": "all-linear"},
    "dora": {"target_modules": ["q_proj", "down_proj"], "use_dora": True},
    "tied head": {"target_modules": ["v_proj", "lm_head"]},
    "saved embedding": {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "post_attention_layernorm"]},
}


def save_family(family, folder):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    dense_model(family, torch.float32).save_pretrained(folder)


def test_layers_that_a_dense_checkpoint_joins_stay_apart_from_a_packed_source_too(quantize, tmp_path):
    save_family("lara_mini", tmp_path / "dense")
    quantize(tmp_path / "dense", "--bits", 8, output="first")
    quantize(tmp_path / "first", "--bits", 8)
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "packed"))
    assert first.keys() == second.keys()
    assert error(logits(load(tmp_path / "packed")), logits(load(tmp_path / "first"))) < 0.03


def test_check_reads_a_family_that_borrows_anothers_class(quantize, command, tmp_path):  # noqa: F811
    save_family("glmga", tmp_path / "dense")
    quantize(tmp_path / "dense")
    assert json.loads(command("check", str(tmp_path / "packed"), "--json").stdout)["will_load"]


def tuned(base, folder, size=0.05, **settings):
    """Saves an adapter, and returns the logits of the model that has it."""
    peft = upstream("peft")
    model = peft.get_peft_model(load(base), peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    return logits(model)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_on_a_dense_base(kind, quantize, saved, tmp_path):
    base = saved(tie_word_embeddings=True)
    expected = tuned(base, tmp_path / "adapter", **ADAPTERS[kind])
    quantize(tmp_path / "adapter", "--bits", 8)
    assert error(logits(load(tmp_path / "packed")), expected) < 0.15 * error(logits(load(base)), expected)
    assert not [file for file in (tmp_path / "packed").iterdir() if "adapter" in file.name]


@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
def test_an_adapter_on_experts(is_packed, quantize, saved, tmp_path):
    base = saved("mixtral")
    if is_packed:
        write_checkpoint(base, "awq", "mixtral")
    has_stacks = not transformers.__version__.startswith("4.")
    experts = {"target_parameters": ["gate_up_proj", "down_proj"]} if has_stacks else {}
    expected = tuned(base, tmp_path / "adapter", target_modules=["v_proj"] if experts else ["w1", "w2"], **experts)
    quantize(tmp_path / "adapter", "--bits", 8, "--group-size", 32)
    assert_logits(oracle_logits(tmp_path / "packed", tmp_path / "unpacked"), expected, "the merged model", 0.06)
    assert error(logits(load(base)), expected) > 0.15


def test_an_adapter_that_added_tokens(quantize, saved, tmp_path):
    peft, model, tokenizer = upstream("peft"), load(saved()), tiny_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    model.resize_token_embeddings(136)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "adapter")
    quantize(tmp_path / "adapter", "--bits", 8)
    assert_logits(logits(load(tmp_path / "packed")), logits(model), "the merged model", 0.06)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "packed").encode("<tool>") == [128]


def test_a_vision_tower_is_kept_unless_an_adapter_was_trained_without_it(quantize, tmp_path):
    if "qwen3_5" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no qwen3_5")
    text = tiny_model("qwen3_5_text", layer_types=["full_attention"] * 2).config.to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "dense")
    (tmp_path / "dense/preprocessor_config.json").write_text("{}")
    quantize(tmp_path / "dense", output="whole")
    assert any("visual" in key for key in load_file(tmp_path / "whole/model.safetensors"))
    assert (tmp_path / "whole/preprocessor_config.json").exists()
    expected = tuned(tmp_path / "dense", tmp_path / "adapter", target_modules="all-linear")
    quantize(tmp_path / "adapter", "--bits", 8)
    assert_logits(logits(load(tmp_path / "packed")), expected, "the merged model", 0.06)


def test_an_adapter_on_a_bitsandbytes_base(quantize, saved, tmp_path):
    upstream("bitsandbytes")
    if transformers.__version__ < "4.57" and not torch.cuda.is_available():
        pytest.skip("this transformers loads bitsandbytes' layers only on a GPU")
    request = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    AUTO.from_pretrained(saved(), quantization_config=request).save_pretrained(tmp_path / "nf4")
    expected = tuned(tmp_path / "nf4", tmp_path / "adapter", target_modules="all-linear")
    quantize(tmp_path / "adapter", "--bits", 8)
    assert_logits(logits(load(tmp_path / "packed")), expected, "the merged model", 0.06)


@pytest.mark.parametrize("is_calibrated", [False, True], ids=["rounded", "calibrated"])
def test_a_slight_adapter_on_a_packed_base_is_not_rounded_away(is_calibrated, quantize, saved, data, tmp_path):
    quantize(saved(), output="base")
    expected = tuned(tmp_path / "base", tmp_path / "adapter", 0.01, target_modules="all-linear")
    quantize(tmp_path / "adapter", *(["--data", data] if is_calibrated else []))
    base, got = (logits(load(tmp_path / name)) for name in ("base", "packed"))
    assert 0.75 < ((got - base) * (expected - base)).sum() / (expected - base).square().sum() < 1.25


@pytest.mark.parametrize("base", ["dense", "gptq"])
def test_only_one_block_at_a_time_is_dense_in_memory(base, quantize, saved, monkeypatch, tmp_path):
    folder, finished, round_block = saved(num_hidden_layers=3), [], sequential.round_block
    if base == "gptq":
        write_checkpoint(folder, base, num_hidden_layers=3)
    tuned(folder, tmp_path / "adapter", target_modules="all-linear")

    def watched(block, *args):
        assert [weight() for weight in finished] == [None] * len(finished)
        finished.append(weakref.ref(block.mlp.up_proj.weight))
        return round_block(block, *args)

    monkeypatch.setattr(sequential, "round_block", watched)
    gc.disable()
    try:
        quantize(tmp_path / "adapter")
    finally:
        gc.enable()
    assert len(finished) == 3


def test_an_adapter_that_does_not_fit_its_base_is_refused(quantize, saved, tmp_path):
    tuned(saved(), tmp_path / "adapter", target_modules=["q_proj"])
    file = tmp_path / "adapter/adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file({key.replace(".1.", ".7."): tensor for key, tensor in tensors.items()}, file)
    assert "has no base_model.model.model.layers.7" in quantize(tmp_path / "adapter", exit_code=1).stderr
    save_file({key: tensor for key, tensor in tensors.items() if ".1." not in key}, file)
    assert "lacks base_model.model.model.layers.1" in quantize(tmp_path / "adapter", exit_code=1).stderr
    assert not (tmp_path / "packed").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("notepad.txt", "ab\r\ncd".encode("utf-16")),
        ("lines.jsonl", b'\xef\xbb\xbf{"text": "ab"}\r\n\r\n"cde"\n'),
        ("list.json", b'[\n"ab",\n{"text": "cde", "id": 7}\n]'),
        ("chat.jsonl", b'{"messages": [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "cde"}]}'),
    ],
)
def test_the_forms_of_data(name, content, quantize, saved, tmp_path):
    dense, tokenizer = saved(num_hidden_layers=1), tiny_tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    tokenizer.save_pretrained(dense)
    (tmp_path / name).write_bytes(content)
    assert "on 5 tokens" in quantize(dense, "--data", tmp_path / name).stderr


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.txt", b" \n", "holds no text"),
        ("empty.jsonl", b'{"text": ""}\n', "holds no text"),
        ("data.parquet", b"PAR1\0\0", "is not text"),
        ("latin.txt", b"caf\xe9", "not text in UTF-8"),
        ("cut.jsonl", b'{"text": "a"}\n{"text": ', "line 2 of"),
        ("other.jsonl", b'{"body": "a"}', 'neither a "text"'),
    ],
)
def test_bad_data_is_refused_before_the_model_is_opened(name, content, cause, quantize, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert cause in quantize(tmp_path, "--data", tmp_path / name, exit_code=2).stderr


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("roberta", {"max_position_embeddings": 66, "is_decoder": True, "intermediate_size": 64}),
        ("mpt", {"max_seq_len": 64}),
    ],
)
def test_no_window_is_longer_than_the_models_context(family, settings, quantize, data, tmp_path):
    tokenizer, sizes = tiny_tokenizer(), {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes, **settings)
    for part in (AUTO.from_config(config), tokenizer):
        part.save_pretrained(tmp_path / "dense")
    data.write_text("".join(TEXTS) * 10)
    assert "layers of 4 bits" in quantize(tmp_path / "dense", "--data", data).stdout


def test_a_model_that_rescales_its_weights_is_refused(quantize, tmp_path):
    transformers.RwkvConfig(vocab_size=64, hidden_size=64, num_hidden_layers=2).save_pretrained(tmp_path / "dense")
    assert "rescale_every" in quantize(tmp_path / "dense", exit_code=1).stderr


def test_other_mistakes_are_refused_before_the_weights_are_read(quantize, saved, tmp_path):
    dense = saved(hidden_size=192)
    (dense / "model.safetensors").unlink()
    misfit = quantize(dense, "--group-size", 128, exit_code=1).stderr
    assert "192 inputs of model.layers.0.self_attn.q_proj. A group size of 64 divides" in misfit
    assert "invalid choice" in quantize(dense, "--bits", 5, exit_code=2).stderr
    assert "cannot read" in quantize(dense, "--data", tmp_path / "absent", exit_code=2).stderr
    assert "holds a model already" in quantize(dense, output="dense", exit_code=2).stderr
    assert "is a file" in quantize(dense, output="dense/config.json", exit_code=2).stderr
    assert "has no config.json" in quantize(tmp_path, exit_code=1).stderr
    assert not (tmp_path / "packed").exists()


def test_a_failure_in_a_late_block_names_it_and_leaves_the_folder_as_it_was(quantize, tmp_path):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = torch.nan
    model.save_pretrained(tmp_path / "dense")
    (tmp_path / "packed").mkdir()
    (tmp_path / "packed/notes.md").write_text("mine")
    assert "model.layers.1.mlp.up_proj.weight holds NaN" in quantize(tmp_path / "dense", exit_code=1).stderr
    assert [file.name for file in (tmp_path / "packed").iterdir()] == ["notes.md"]
