"""What is known of transformers' own loader without running it."""

from __future__ import annotations

import re
from collections.abc import Collection
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from packaging.version import Version

from compat_patches.checkpoints.dialects import Scheme
from compat_patches.checkpoints.files import Checkpoint
from compat_patches.engine.versions import installed_version

_BLOCK = re.compile(r".*?\.\d+\.")  # the start of a key, up to its decoder layer's number


class LoadOutcome(NamedTuple):
    """What `_load_pretrained_model` returns, whatever its shape in this release."""

    missing: Collection[str]
    unexpected: Collection[str]
    on_disk: dict[str, Any]  # accelerate's index of the tensors that are offloaded there


def missing_requirement(method: str) -> str | None:
    if is_at_least("transformers", "5"):
        return _missing("gptqmodel") or (_missing("optimum") if method == "gptq" else None)
    if method == "awq":
        has_device = torch.cuda.is_available() or find_spec("intel_extension_for_pytorch")
        return _missing("awq") or (None if has_device else "it needs a GPU")
    if is_at_least("optimum", "2.1"):  # which dropped auto-gptq
        return _missing("gptqmodel")
    return _missing("optimum") or (None if find_spec("gptqmodel") else _missing("auto_gptq"))


def misreading(scheme: Scheme, declared: dict[str, Any], checkpoint: Checkpoint) -> str | None:
    """How it would go wrong with this checkpoint. `declared` is the settings in config.json, which are all it reads."""
    if not declared or scheme.packing != type(scheme)(declared).packing:
        return "config.json does not have all the settings"
    if checkpoint.entry and not checkpoint.entry.startswith(("model.", "pytorch_model.")):
        return f"it does not look for {checkpoint.entry}"
    blocks = {block[0] for layer in checkpoint.packed_layers() if (block := _BLOCK.match(layer))}
    for key, tensor in checkpoint.tensors.items():
        layer, _, kind = key.rpartition(".")
        is_linear = kind == "weight" and tensor.dim() == 2 and (block := _BLOCK.match(key)) and block[0] in blocks
        if is_linear and not scheme.says_dense(layer):
            return f"it would take {layer} to be packed"
    return None


def _missing(module: str) -> str | None:
    package = {"awq": "autoawq", "auto_gptq": "auto-gptq"}.get(module, module)
    return None if find_spec(module) else f"it needs {package}"


def is_at_least(package: str, release: str) -> bool:
    return Version(installed_version(package) or "0").release >= Version(release).release
