"""What is known of transformers' own loader without running it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from itertools import starmap
from typing import Any, NamedTuple

import torch

from compat_patches.checkpoints.dialects import Scheme
from compat_patches.checkpoints.files import Checkpoint
from compat_patches.engine.versions import is_at_least

_BLOCK = re.compile(r".*?\.\d+\.")  # the start of a key, up to its decoder layer's number
_MOST_LAYERS = 2048  # of packed ones that it loads in reasonable time

# The methods for which our loader is the default, and why.
DRAWBACKS = {
    "compressed-tensors": "it would expand the weights to dense",
    "auto-round": "it needs auto-round, and runs the experts one by one",
    "hqq": "it needs hqq, and on transformers 5 leaves the weights random",
}


class LoadOutcome(NamedTuple):
    """What `_load_pretrained_model` returns, whatever its shape in this release."""

    missing: Collection[str]
    unexpected: Collection[str]
    on_disk: dict[str, Any]  # accelerate's index of the tensors that are offloaded there


def missing_requirement(method: str) -> str | None:
    if method == "hqq" and is_at_least("transformers", "5"):
        return "it leaves HQQ's weights random"
    if method in DRAWBACKS:
        return _missing(method.replace("-", "_"))
    if is_at_least("transformers", "5"):
        return _missing("gptqmodel") or (_missing("optimum") if method == "gptq" else None)
    if method == "awq":
        has_device = torch.cuda.is_available() or find_spec("intel_extension_for_pytorch")
        return _missing("awq") or (None if has_device else "it needs a GPU")
    if is_at_least("optimum", "2.1"):  # which dropped auto-gptq
        return _missing("gptqmodel")
    return _missing("optimum") or (None if find_spec("gptqmodel") else _missing("auto_gptq"))


def library_that_loads(method: str) -> str | None:
    """For the report: the module whose layers transformers' loader would build, unless ours goes first."""
    if method in DRAWBACKS or missing_requirement(method):
        return None
    if is_at_least("transformers", "5") or (method == "gptq" and find_spec("gptqmodel")):
        return "gptqmodel"
    return "awq" if method == "awq" else "auto_gptq"


def asks_for_upstream(scheme: Scheme, declared: dict[str, Any], request: Any) -> str | None:
    """`request` is the caller's `quantization_config`, whose `to_dict` leaves out the options for loading."""
    asked = {**declared, **(request if isinstance(request, Mapping) else getattr(request, "__dict__", {}))}
    if scheme.method not in DRAWBACKS:
        return None
    if asked.get("dequantize") or asked.get("run_compressed") is False:
        return "quantization_config asks for dense weights"
    if request is not None and asked.get("backend") not in (None, "auto", declared.get("backend")):
        return f"quantization_config asks for the back end {asked['backend']}"
    return None


def misreading(scheme: Scheme, declared: dict[str, Any], checkpoint: Checkpoint) -> str | None:
    """How it would go wrong with this checkpoint. `declared` is the settings in config.json, which are all it reads."""
    if not declared or scheme.packing != type(scheme)(declared).packing:
        return "config.json does not have all the settings"
    if checkpoint.entry and not checkpoint.entry.startswith(("model.", "pytorch_model.")):
        return f"it does not look for {checkpoint.entry}"
    if len(checkpoint.packed_layers) > _MOST_LAYERS:
        return f"it takes minutes for {len(checkpoint.packed_layers)} packed layers"
    if peculiarity := next(filter(None, starmap(scheme.peculiarity, checkpoint.packed_layers.items())), None):
        return peculiarity
    if any(starmap(scheme.has_wrapped_zeros, checkpoint.packed_layers.items())):
        return "the checkpoint has a zero point of 0, which the libraries do not all read alike"
    blocks = {block[0] for layer in checkpoint.packed_layers if (block := _BLOCK.match(layer))}
    for key, tensor in checkpoint.tensors.items():
        layer, _, kind = key.rpartition(".")
        is_linear = kind == "weight" and tensor.dim() == 2 and (block := _BLOCK.match(key)) and block[0] in blocks
        if is_linear and not scheme.says_dense(layer):
            return f"it would take {layer} to be packed"
    return None


def _missing(module: str) -> str | None:
    package = "autoawq" if module == "awq" else module.replace("_", "-")
    return None if find_spec(module) else f"it needs {package}"
