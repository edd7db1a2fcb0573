"""Lets other threads sample while `generate` captures a graph. `_begin` in passes/graphs.py says why they must wait."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from compat_patches.layers.tracing import is_compiling
from compat_patches.passes import graphs

from ..._shared.scoped import substituted

_TORCHS_MULTINOMIAL = torch._C._VariableFunctions.multinomial


def sampling_waits_for_captures() -> AbstractContextManager[object]:
    """Another library's replacement of torch's function is left in place."""
    is_needed = torch.cuda.is_initialized() and torch.multinomial in (_TORCHS_MULTINOMIAL, _multinomial)
    return substituted(torch, **({"multinomial": _multinomial} if is_needed else {}))


def _multinomial(*args: Any, **kwargs: Any) -> Tensor:
    if is_compiling():
        return _TORCHS_MULTINOMIAL(*args, **kwargs)
    with graphs.beginning:
        return _TORCHS_MULTINOMIAL(*args, **kwargs)
