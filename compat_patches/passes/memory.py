"""How much more memory a device can give to this process."""

from __future__ import annotations

from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> int | None:
    """None where that cannot be told."""
    if device.type == "cpu":
        return _free_on_host(with_swap=True)
    if device.type != "cuda":
        return None
    free, cached = torch.cuda.mem_get_info(device)[0], torch.cuda.memory_reserved(device)
    # A GPU that shares the host's memory, as DGX Spark's does, counts the page cache as used.
    if getattr(torch.cuda.get_device_properties(device), "is_integrated", False):
        free = _free_on_host(with_swap=False) or free
    return int(free + cached - torch.cuda.memory_allocated(device))


def _free_on_host(with_swap: bool) -> int | None:
    limits = _left_in_container()
    try:
        import psutil  # accelerate brings it
    except ImportError:
        return min(limits, default=None)
    return min([*limits, psutil.virtual_memory().available + (psutil.swap_memory().free if with_swap else 0)])


def _left_in_container() -> list[int]:
    """psutil sees the whole machine. The container's page cache counts as free, since it gives way."""
    try:
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))["anon"]
        return [int((_CGROUP / "memory.max").read_text()) - int(used)]
    except (OSError, KeyError, ValueError):  # there is no container, or its limit is "max"
        return []
