"""What the loader does differently on transformers 5. v4.py has the same functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..._shared.unfuse import upstream_conversions
from . import v4
from .upstream import LoadOutcome


def read_outcome(returned: Any) -> LoadOutcome:
    """5.0 returns one record. Later releases return the index of what is on disk beside it."""
    info, on_disk = returned if isinstance(returned, tuple) else (returned, returned.disk_offload_index)
    return LoadOutcome(info.missing_keys, info.unexpected_keys, on_disk or {})


def renamer(model: Any, key_mapping: dict[str, str] | None) -> Callable[[str], str]:
    renamings = [step for step in upstream_conversions(model, key_mapping) if not hasattr(step, "operations")]
    return lambda key: functools.reduce(lambda name, step: step.rename_source_key(name)[0], renamings, key)


def while_loading() -> AbstractContextManager[object]:
    return nullcontext()


def correct_dtypes(model: Any, stored: Mapping[str, Tensor], planned: Mapping[str, Any], outcome: LoadOutcome) -> None:
    """Besides what 4 needs: some releases do not cast a tensor that they have renamed."""
    v4.correct_dtypes(model, stored, planned, outcome)
    for name, parameter in model.named_parameters():
        if parameter.dtype in (torch.float16, torch.bfloat16):
            parameter.data = parameter.data.to(planned.get(name, parameter.dtype))
