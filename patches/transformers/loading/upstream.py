"""What is known of transformers' own loader without running it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from itertools import starmap
from typing import Any, NamedTuple

import torch

from compat_patches.checkpoints.dialects import DIALECTS, Scheme
from compat_patches.checkpoints.files import Checkpoint
from compat_patches.engine.versions import is_at_least

_BLOCK = re.compile(r".*?\.\d+\.")  # the start of a key, up to its decoder layer's number
_MOST_LAYERS = 2048  # of packed ones that it loads in reasonable time

# transformers' loader goes first for these methods, since a compiled extension may then run the layers.
GOES_FIRST = ("awq", "gptq")
_DRAWBACKS = {
    "compressed-tensors": "it would dequantize the weights",
    "auto-round": "it needs auto-round, and runs the experts one by one",
    "hqq": "it needs hqq, and on transformers 5 leaves the weights random",
}


class LoadOutcome(NamedTuple):
    """What `_load_pretrained_model` returns, whatever its shape in this release."""

    missing: Collection[str]
    unexpected: Collection[str]
    on_disk: dict[str, Any]  # accelerate's index of the tensors that are offloaded there


def drawback(method: str) -> str | None:
    """Why our loader is the default for this method, if it is."""
    return None if method in GOES_FIRST else _DRAWBACKS.get(method, "its layers would not run on our kernels")


def missing_requirement(method: str) -> str | None:
    if method == "hqq" and is_at_least("transformers", "5"):
        return "it leaves HQQ's weights random"
    if method not in GOES_FIRST:
        return _missing(DIALECTS[method].library)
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
    if method not in GOES_FIRST or missing_requirement(method):
        return None
    if is_at_least("transformers", "5") or (method == "gptq" and find_spec("gptqmodel")):
        return "gptqmodel"
    return DIALECTS[method].library


def asks_for_upstream(scheme: Scheme, declared: dict[str, Any], request: Any) -> str | None:
    """`request` is the caller's `quantization_config`."""
    backend = _values_of(request).get("backend")
    if scheme.method not in GOES_FIRST and backend not in (None, "auto", declared.get("backend")):
        return f"quantization_config asks for the back end {backend}"
    return None


def asks_for_dense(declared: dict[str, Any], request: Any) -> bool:
    asked = {**declared, **_values_of(request)}
    return bool(asked.get("dequantize")) or asked.get("run_compressed") is False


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


def _values_of(request: Any) -> Mapping[str, Any]:
    """Its `to_dict` leaves out the options for loading."""
    return request if isinstance(request, Mapping) else getattr(request, "__dict__", {})
