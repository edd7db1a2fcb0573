"""An adapter's files mean the same to a dense MoE model and to its packed form, however each holds its experts."""

import warnings

import pytest
import transformers

from tests.oracle import relative_error

from .twins import adapted, assert_same, load, logits

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "by name": ("qwen2_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "by Mixtral's names": ("mixtral", {"target_modules": ["w1", "w2", "w3"]}),
    "down alone": ("mixtral", {"target_modules": ["q_proj", "w2"], "use_rslora": True}),
    "all-linear": ("mixtral", {"target_modules": "all-linear"}),
    "by pattern": ("qwen3_moe", {"target_modules": r".*\.(q_proj|gate_proj|up_proj|down_proj)"}),
    "by parameter": ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "gpt-oss": ("gpt_oss", {"target_modules": "all-linear", "target_parameters": [f"1.{name}" for name in STACKS]}),
    "gpt-oss's own files": ("gpt_oss", {"target_modules": "all-linear", "target_parameters": STACKS}),
}


@pytest.fixture(params=CASES)
def case(request, peft, twins):
    family, settings = CASES[request.param]
    if "target_parameters" in settings and family != "gpt_oss" and transformers.__version__ < "5":
        pytest.skip("transformers 4 does not stack experts")
    return twins("mxfp4" if "files" in request.param else "gptq", family), peft.LoraConfig(
        r=4, lora_alpha=12, **settings
    )


@pytest.mark.parametrize(("source", "target"), [("dense", "packed"), ("packed", "dense"), ("packed", "packed")])
def test_an_adapter_moves(peft, case, source, target, tmp_path):
    pair, config = case
    model = adapted(load(pair.folder / source), config)
    model.save_pretrained(tmp_path)
    assert relative_error(logits(model), logits(pair.dense())) > 0.01
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        moved = peft.PeftModel.from_pretrained(load(pair.folder / target), tmp_path)
    assert_same(logits(moved), logits(model))
    assert_same(logits(moved.merge_and_unload()), logits(model))


def test_transformers_own_load_adapter_takes_the_dense_models(case, tmp_path):
    pair, config = case
    dense, ours = adapted(pair.dense(), config), pair.packed()
    dense.save_pretrained(tmp_path)
    ours.load_adapter(str(tmp_path))
    assert_same(logits(ours), logits(dense))


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 does not stack experts")
def test_an_adapter_that_the_dense_model_could_not_load_is_warned_of(peft, twins):
    with pytest.warns(UserWarning, match="packed model only.*target_parameters"):
        adapted(twins("gptq", "gpt_oss").packed(), peft.LoraConfig(target_modules=["down_proj"]))
