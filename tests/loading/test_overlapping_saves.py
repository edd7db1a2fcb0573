"""A load that a save overtakes gives one whole model, or says what happened."""

import shutil

import pytest
import transformers

from compat_patches.checkpoints.saving import replacing_model
from compat_patches.patches.transformers.loading import attempt, library_checks

from .checkpoints import Checkpoint, make


@pytest.fixture
def models(tmp_path):
    """Their tensors have the same shapes, so a mixture would load."""
    old = make(tmp_path / "folder", "gptq", num_hidden_layers=1)
    return old, make(tmp_path / "new", "gptq", num_hidden_layers=1, initializer_range=0.2, hidden_act="relu")


def save_after(monkeypatch, owner, name, models, times=1):
    original, left = getattr(owner, name), [times]

    def overtaken(*args, **kwargs):
        result = original(*args, **kwargs)
        if left[0]:
            left[0] -= 1
            with replacing_model(models[0].folder) as staged:
                shutil.copytree(models[1].folder, staged, dirs_exist_ok=True, copy_function=shutil.copy)
        return result

    monkeypatch.setattr(owner, name, overtaken)


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        ("AutoModelForCausalLM", transformers.AutoConfig, "from_pretrained"),
        ("AutoModelForCausalLM", attempt.PackedAttempt, "__init__"),
        ("LlamaForCausalLM", attempt.PackedAttempt, "__init__"),
    ],
    ids=["after-the-config", "after-the-weights", "own-class"],
)
def test_the_load_starts_again(kind, owner, name, models, monkeypatch):
    save_after(monkeypatch, owner, name, models)
    models[1].check(getattr(transformers, kind).from_pretrained(models[0].folder))


def test_it_is_refused_where_it_cannot_start_again(models, monkeypatch):
    config = transformers.AutoConfig.from_pretrained(models[0].folder)
    save_after(monkeypatch, attempt.PackedAttempt, "__init__", models, times=4)
    for options in ({"config": config}, {}):
        with pytest.raises(OSError, match="while it was being loaded"):
            models[0].load(**options)
    Checkpoint(models[0].folder, models[1].expected).check()


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_from_quantized_refuses(method, tmp_path, monkeypatch):
    models = [make(tmp_path / name, method, num_hidden_layers=1) for name in ("folder", "new")]
    save_after(monkeypatch, library_checks, "unfilled", models)
    with pytest.raises(OSError, match="while it was being loaded"):
        models[0].from_quantized(method)
