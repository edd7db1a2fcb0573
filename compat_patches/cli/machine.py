"""For the report: the GPUs, and which kernel serves each weight format."""

from __future__ import annotations

import sys
from typing import Any

from ..engine.registry import registry
from ..engine.settings import active
from ..record import APPLIED, WAITING, Status

# Each way in which a format gets loaded, and the patch that chooses its kernel.
ROUTES = (
    ("AWQ", "AutoAWQ", "autoawq.fast-kernel"),
    ("GPTQ", "auto-gptq", "auto-gptq.fast-kernel"),
    ("HQQ", "mixtral-offloading", "mixtral-offloading.fast-kernel"),
)


def gpus() -> list[dict[str, Any]]:
    """As torch sees them, since that decides the kernel."""
    cuda = sys.modules["torch"].cuda
    cards = [cuda.get_device_properties(index) for index in range(cuda.device_count())]
    return [
        {"name": card.name, "capability": f"{card.major}.{card.minor}", "memory_gib": round(card.total_memory / 2**30)}
        for card in cards
    ]


def kernels(statuses: list[Status]) -> list[dict[str, str]]:
    by_id = {status.id: status for status in statuses}
    return [
        {"format": name, "route": route, "patch": patch_id, "kernel": _kernel(by_id[patch_id])}
        for name, route, patch_id in ROUTES
    ]


def _kernel(status: Status) -> str:
    if status.state == APPLIED:
        return "; ".join(registry.remarks(status.id)) or status.reason
    if status.state != WAITING:
        return f"none of ours ({status.state}: {status.reason})"
    try:
        from ..kernels import describe_back_end  # imports torch, which may be missing or broken

        return f"once it is imported, {describe_back_end(active.kernels)}"
    except Exception as error:
        return f"none of ours ({type(error).__name__}: {error})"
