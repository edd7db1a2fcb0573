"""What the loader does differently on transformers 4. v5.py has the same functions."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import modeling_utils

from compat_patches.checkpoints.build import PackedLayer
from compat_patches.checkpoints.files import Checkpoint
from compat_patches.engine.versions import is_at_least
from compat_patches.formats.storage import ACTIVATION_SCALES

from ..._shared.scoped import Overlay, substituted
from . import v4_experts
from .upstream import LoadOutcome
from .withhold import withholding

separate_experts = v4_experts.separate_experts


def read_outcome(returned: tuple[Any, ...]) -> LoadOutcome:
    _, missing, unexpected, _, on_disk, _ = returned
    on_disk = on_disk or {}
    # 4.46 misses a `weight_g_idx` that is there, since it takes it for the `weight_g` of a weight norm.
    return LoadOutcome([name for name in missing if name not in on_disk], unexpected, on_disk)


def restore_sizes(model: Any, planned: Mapping[str, Tensor], returned: Any) -> None:
    """transformers 4 compares the shapes itself."""


def device_map_of(call: inspect.BoundArguments) -> Any:
    return call.arguments["device_map"]


def leaving_out(
    layers: Sequence[PackedLayer], checkpoint: Checkpoint, call: inspect.BoundArguments
) -> AbstractContextManager[None]:
    return withholding(layers, checkpoint, call, opens_files=False)


def renamer(model: Any, key_mapping: dict[str, str] | None) -> Callable[[str], str]:
    patterns = key_mapping or getattr(model, "_checkpoint_conversion_mapping", None) or {}
    return lambda key: next((re.sub(old, new, key) for old, new in patterns.items() if re.search(old, key)), key)


def merged_names(model: Any, names: Iterable[str]) -> set[str]:
    return set()


def while_loading() -> AbstractContextManager[object]:
    """Two faults of the earlier releases. What takes their place gives any other thread's load the same result."""
    changes = ExitStack()
    if not is_at_least("transformers", "4.48"):
        changes.enter_context(substituted(modeling_utils, safe_open=_open_without_metadata))
    if hasattr(modeling_utils, "set_initialized_submodules"):
        changes.enter_context(substituted(modeling_utils, set_initialized_submodules=_mark_loaded_modules))
    return changes


@contextmanager
def _open_without_metadata(*args: Any, **kwargs: Any) -> Iterator[Overlay]:
    """transformers fails on a file that does not say which framework wrote it."""
    with safe_open(*args, **kwargs) as file:
        yield Overlay(file, metadata=lambda: {"format": "pt", **(file.metadata() or {})})


def _mark_loaded_modules(model: Any, state_dict_keys: Iterable[str]) -> dict[str, Any]:
    """transformers 4.46 goes through every key for every module, which takes minutes for thousands of experts."""
    loaded, others = set(state_dict_keys), {}
    for name, module in model.named_modules():
        if loaded.issuperset(module.state_dict(prefix=name and f"{name}.")):
            module._is_hf_initialized = True
        else:
            others[name] = module
    return others


def correct_dtypes(model: Any, stored: Mapping[str, Tensor], planned: Mapping[str, Any], outcome: LoadOutcome) -> None:
    """transformers casts every float to the model's dtype, the scales of activations too, and on disk any tensor."""
    dtype = model.dtype
    for name, tensor in stored.items():
        path, _, kind = name.rpartition(".")
        is_scale = kind == "scales" or (kind in ACTIVATION_SCALES and name not in planned)
        if "safetensors_file" in outcome.on_disk.get(name, ()):
            if is_scale or not tensor.is_floating_point():
                outcome.on_disk[name].pop("dtype", None)
        elif is_scale and tensor.dtype != dtype:
            with suppress(AttributeError):  # the model has no place for it
                if not (held := getattr(layer := model.get_submodule(path), kind)).is_meta:
                    setattr(layer, kind, tensor.to(held.device, copy=True))
