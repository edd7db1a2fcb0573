"""Every module of AutoAWQ and auto-gptq imports on this stack, so a moved name shows before a user meets it."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

from compat_patches.patches._shared import moved_names
from tests.patches.libraries import upstream

# Compiled extensions, and what only the evaluation scripts and the image helpers use.
OPTIONAL = ("autogptq_", "exllama", "cQIGen", "intel_ext", "lm_eval", "evaluate", "scipy", "requests", "PIL", "torchvision")


def modules_of(library):
    root = Path(upstream(library).__file__).parent
    for file in sorted(root.rglob("*.py")):
        yield ".".join([library, *file.relative_to(root).with_suffix("").parts]).removesuffix(".__init__")


@pytest.mark.parametrize("library", ["awq", "auto_gptq"])
def test_every_module_imports(library):
    names, failures = list(modules_of(library)), {}
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and str(error.name).startswith(OPTIONAL)):
                failures[name] = repr(error)
    assert len(names) > 40 and not failures


def test_a_family_that_transformers_lacks_stops_only_itself(tmp_path):
    source = tmp_path / "borrower.py"
    source.write_text(
        "from transformers.models.not_yet.modeling_not_yet import NotYetLayer\n"
        "from transformers.models.llama.modeling_llama import LlamaRMSNorm, LlamaRetiredLayer\n"
    )
    spec = importlib.util.spec_from_file_location("borrower", source)
    module = importlib.util.module_from_spec(spec)
    with moved_names.lend(module):
        spec.loader.exec_module(module)
    llama = sys.modules["transformers.models.llama.modeling_llama"]
    assert module.LlamaRMSNorm is llama.LlamaRMSNorm and not hasattr(llama, "LlamaRetiredLayer")
    assert not [name for name in sys.modules if "not_yet" in name]
    with pytest.raises(ImportError, match="transformers has no NotYetLayer"):
        module.NotYetLayer()


def test_shards_are_named_and_indexed_as_transformers_reads_them():
    tensors = {name: torch.zeros(250) for name in "abc"}
    assert moved_names.shard_checkpoint(tensors, "1GB", "model.safetensors") == ({"model.safetensors": tensors}, None)
    shards, index = moved_names.shard_checkpoint(tensors, "2KB", "model.safetensors")
    first, second = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    assert {file: list(shard) for file, shard in shards.items()} == {first: ["a", "b"], second: ["c"]}
    assert index == {"metadata": {"total_size": 3000}, "weight_map": {"a": first, "b": first, "c": second}}
