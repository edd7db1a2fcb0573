"""What the loader does differently on transformers 5. v4.py has the same functions."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from compat_patches.checkpoints.build import PackedLayer
from compat_patches.checkpoints.files import Checkpoint

from ..moe.unfuse import unfuse_experts, upstream_conversions
from . import v4
from .upstream import LoadOutcome
from .v4_experts import GraniteBlockWithoutLogits, separate_granites_experts
from .withhold import withholding


def separate_experts(model: Any, checkpoint: Checkpoint, wanted: Callable[[str], bool]) -> None:
    unfuse_experts(model, wanted)
    separate_granites_experts(model, checkpoint, GraniteBlockWithoutLogits)


def read_outcome(returned: Any) -> LoadOutcome:
    """5.0 returns one record. Later releases return the index of what is on disk beside it."""
    info, on_disk = returned if isinstance(returned, tuple) else (returned, returned.disk_offload_index)
    return LoadOutcome(info.missing_keys, info.unexpected_keys, on_disk or {})


def restore_sizes(model: Any, planned: Mapping[str, Tensor], returned: Any) -> None:
    """With a quantizer, some releases take a tensor of any shape, so a head that the caller resized would not be."""
    info = returned[0] if isinstance(returned, tuple) else returned
    for name, loaded in list(model.named_parameters()):
        if name in planned and loaded.shape != planned[name].shape:
            path, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(path), own_name, planned[name])
            info.mismatched_keys.add((name, loaded.shape, planned[name].shape))


def device_map_of(call: inspect.BoundArguments) -> Any:
    return call.arguments["load_config"].device_map


@contextmanager
def leaving_out(layers: Sequence[PackedLayer], checkpoint: Checkpoint, call: inspect.BoundArguments) -> Iterator[None]:
    with withholding(layers, checkpoint, call, opens_files=True):
        yield
    # `save_pretrained` reverses only the renamings that the load was seen to use. Show it one key of each kind.
    steps = call.arguments["load_config"].weight_mapping or []
    if steps and hasattr(steps[0], "was_used"):
        kinds = {re.sub(r"\.\d+\b", "", layer.key): f"{layer.key}.{next(iter(layer.tensors))}" for layer in layers}
        list(map(_renaming_by(steps), kinds.values()))
        call.arguments["model"]._weight_conversions = [step for step in steps if step.was_used()]


def renamer(model: Any, key_mapping: dict[str, str] | None) -> Callable[[str], str]:
    return _renaming_by(upstream_conversions(model, key_mapping))


def _renaming_by(steps: list[Any]) -> Callable[[str], str]:
    renamings = [step for step in steps if not hasattr(step, "operations")]
    return lambda key: functools.reduce(lambda name, step: step.rename_source_key(name)[0], renamings, key)


def merged_names(model: Any, names: Iterable[str]) -> set[str]:
    """The parameters that transformers makes of these tensors, as when it stacks experts that are dense."""
    merges = [step for step in upstream_conversions(model) if hasattr(step, "operations")]
    made = ((step, step.rename_source_key(name)) for name in names for step in merges)
    # One tensor may be split into several parameters, of which the renaming gives only the first.
    return {
        name.replace(step.target_patterns[0], target)
        for step, (name, matched) in made
        if matched
        for target in step.target_patterns
    }


def while_loading() -> AbstractContextManager[object]:
    return nullcontext()


def correct_dtypes(model: Any, stored: Mapping[str, Tensor], planned: Mapping[str, Any], outcome: LoadOutcome) -> None:
    """Besides what 4 needs: some releases do not cast a tensor that they have renamed."""
    v4.correct_dtypes(model, stored, planned, outcome)
    for name, parameter in model.named_parameters():
        if parameter.dtype in (torch.float16, torch.bfloat16):
            parameter.data = parameter.data.to(planned.get(name, parameter.dtype))
