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
from compat_patches.engine.settings import active
from compat_patches.engine.versions import is_at_least
from compat_patches.formats.storage import CODES

from ..._shared.kernel_choice import has_fast_kernels

_BLOCK = re.compile(r".*?\.\d+\.")  # the start of a key, up to its decoder layer's number
_MOST_LAYERS = 2048  # of packed ones that it loads in reasonable time

# For these, transformers builds a library's layers, which hold the file's tensors as they are.
BY_A_LIBRARY = ("awq", "gptq")
_BUILT_IN = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4")
_NO_CHOICE = (None, "auto", "auto_trainable", "autoawq")  # as a `backend`. The last is the default on transformers 4


class LoadOutcome(NamedTuple):
    """What `_load_pretrained_model` returns, whatever its shape in this release."""

    missing: Collection[str]
    unexpected: Collection[str]
    on_disk: dict[str, Any]  # accelerate's index of the tensors that are offloaded there


def wish_for_upstream(method: str, declared: dict[str, Any], options: Mapping[str, Any]) -> str | None:
    """Why its loader is to go first, if it can. Otherwise ours does, since only our layers get CUDA graphs."""
    if active.kernels == "upstream":
        return "COMPAT_PATCHES_KERNELS asks for it"
    if active.kernels != "auto" or method not in (*BY_A_LIBRARY, *_BUILT_IN) or missing_requirement(method):
        return None
    if named := named_back_end(declared, options.get("quantization_config")):
        return f"quantization_config asks for {named}"
    device = None if options.get("device_map") == "cpu" else _accelerator()
    return f"our kernels do not run on {device}" if device and not has_fast_kernels(device) else None


def missing_requirement(method: str) -> str | None:
    # auto-gptq's patches import this file also on transformers 4.36, which has no quantizers.
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    if method == "hqq" and is_at_least("transformers", "5"):
        return "it leaves HQQ's weights random"
    if method not in AUTO_QUANTIZER_MAPPING:
        return f"it does not know the method {method}"
    if method == "fp8" and not is_at_least("transformers", "5") and not _has_fp8_tensor_cores():
        return "it needs an RTX 4090 or a later GPU"
    if method not in BY_A_LIBRARY:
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
    if missing_requirement(method) or not wish_for_upstream(method, {}, {}):
        return None
    if method not in BY_A_LIBRARY:
        return DIALECTS[method].library
    if is_at_least("transformers", "5") or (method == "gptq" and find_spec("gptqmodel")):
        return "gptqmodel"
    return DIALECTS[method].library


def asks_for_upstream(scheme: Scheme, declared: dict[str, Any], options: Mapping[str, Any]) -> str | None:
    """What the caller wants that only its loader gives. `options` are those of `from_pretrained`."""
    request = options.get("quantization_config")
    if scheme.method not in BY_A_LIBRARY and (named := named_back_end(declared, request)):
        return f"quantization_config asks for {named}"
    if scheme.method not in _BUILT_IN or missing_requirement(scheme.method):
        return None
    if scheme.method == "mxfp4" and asks_for_dense(declared, request):  # which it plans the devices for
        return "quantization_config asks for dense weights"
    wants_kernels = (name for name in ("use_kernels", "experts_implementation") if options.get(name))
    return next((f"{name} asks for transformers' kernels" for name in wants_kernels), None)


def named_back_end(declared: dict[str, Any], request: Any) -> str | None:
    """`request` is the caller's `quantization_config`. What only repeats the checkpoint's settings names none."""
    asked = {key: getattr(value, "value", value) for key, value in _values_of(request).items()}
    asked = {key: value for key, value in asked.items() if value != declared.get(key)}
    if asked.get("backend") not in _NO_CHOICE:
        return f"the back end {asked['backend']}"
    if asked.get("version") in ("exllama", "ipex"):
        return f"the version {asked['version']}"
    if (asked.get("exllama_config") or {}).get("version") == 2:  # 1 is the default
        return "exllama's second version"
    return next(filter(asked.get, ("do_fuse", "use_optimized_inference")), None)


def why_no_fallback(scheme: Scheme, checkpoint: Checkpoint) -> str | None:
    """None if its loader may try a checkpoint for which our layers have no place, as it would without us."""
    has_rows = scheme.method == "compressed-tensors" and (
        scheme.packing != "pack-quantized" or scheme.rounds_activations
    )
    if scheme.method not in _BUILT_IN and not has_rows:
        return "it would drop the tensors"
    return missing_requirement(scheme.method) or _misread_blocks(scheme, checkpoint)


def asks_for_dense(declared: dict[str, Any], request: Any) -> bool:
    asked = {**declared, **_values_of(request)}
    return bool(asked.get("dequantize")) or asked.get("run_compressed") is False


def misreading(scheme: Scheme, declared: dict[str, Any], checkpoint: Checkpoint) -> str | None:
    """How it would go wrong with this checkpoint. `declared` is the settings in config.json, which are all it reads."""
    if scheme.method not in BY_A_LIBRARY:
        return _misread_blocks(scheme, checkpoint)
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


def _misread_blocks(scheme: Scheme, checkpoint: Checkpoint) -> str | None:
    """Where it expands FP8, it takes a block's size from the shapes."""
    if scheme.method in ("fp8", "mxfp8") and not _has_fp8_tensor_cores():
        for layer, tensors in checkpoint.packed_layers.items():
            shape = tensors[CODES].shape[-2:] if CODES in tensors else ()
            if any(size > each and size % each for block in scheme.blocks(layer) for size, each in zip(shape, block)):
                return f"the last block of {layer} is short, and it would misplace the scales"
    return None


def _has_fp8_tensor_cores() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


def _accelerator() -> torch.device | None:
    kinds = (kind for kind in ("cuda", "xpu", "npu", "mps") if hasattr(getattr(torch, kind, None), "is_available"))
    return next((torch.device(kind, 0) for kind in kinds if getattr(torch, kind).is_available()), None)


def _missing(module: str) -> str | None:
    package = "autoawq" if module == "awq" else module.replace("_", "-")
    return None if find_spec(module) else f"it needs {package}"


def _values_of(request: Any) -> Mapping[str, Any]:
    """Its `to_dict` leaves out the options for loading."""
    return request if isinstance(request, Mapping) else getattr(request, "__dict__", {})
