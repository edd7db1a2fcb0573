"""Gradient checkpointing has no effect without gradients, but in many releases it turns the KV cache off.

Their loop goes on passing only the newest token, so a model in training mode writes nonsense.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from compat_patches.graphs.shadow import modules_outside_experts

from ..._shared.scoped import substituted


@contextmanager
def without_checkpointing(model: Any) -> Iterator[None]:
    with ExitStack() as restoring:
        for _, module in modules_outside_experts(model) if model.training else ():
            if vars(module).get("gradient_checkpointing") is True:
                restoring.enter_context(substituted(module, gradient_checkpointing=False))
        yield
