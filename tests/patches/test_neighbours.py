"""PEFT beside libraries that are installed and broken, and beside working ones whose layers it does not know."""

import sys
from pathlib import Path
from types import ModuleType

import pytest

from compat_patches.patches.probes.neighbours import write_broken_libraries
from compat_patches.patches.probes.tiny import TOKENS, assert_logits, logits, write_checkpoint
from tests.patches.libraries import upstream
from tests.processes import in_fresh_process


def train_a_step(model, expected):
    peft = upstream("peft")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    assert_logits(logits(adapted), expected, "the model with a new adapter")
    adapted.train()(input_ids=TOKENS, labels=TOKENS).loss.backward()
    gradients = [weight.grad for name, weight in adapted.named_parameters() if "lora_B" in name]
    assert len(gradients) == 2 and all(gradient.any() for gradient in gradients)


def load_and_train(folder):
    sys.path.insert(0, folder)
    for method in ("awq", "gptq"):
        expected = write_checkpoint(Path(folder, f"{method}-model"), method)
        load = upstream("transformers").AutoModelForCausalLM.from_pretrained
        train_a_step(load(f"{folder}/{method}-model", device_map="cpu"), expected)


@pytest.mark.slow
def test_packed_models_load_and_train_beside_broken_libraries(tmp_path):
    upstream("peft")
    write_broken_libraries(tmp_path, "raise AttributeError('a name has moved')")
    in_fresh_process(load_and_train, str(tmp_path))


@pytest.mark.slow
def test_a_library_that_imports_and_lacks_what_peft_asks_for(monkeypatch, tmp_path):
    expected = write_checkpoint(tmp_path, "gptq")
    model = upstream("transformers").AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")
    upstream("peft")
    for name in ("gptqmodel", "gptqmodel.nn_modules.qlinear"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    train_a_step(model, expected)


def test_a_library_counts_once_it_is_imported():
    tests = upstream("peft.import_utils")
    present = {"is_auto_awq_available": "awq", "is_gptqmodel_available": "gptqmodel"}
    name = next(name for name in present if hasattr(tests, name))
    upstream(present[name])
    assert getattr(tests, name)()
