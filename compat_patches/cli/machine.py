"""For the report: the GPUs, which kernel serves each weight format, and what that means for speed."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ..engine.registry import registry
from ..engine.settings import active
from ..record import APPLIED, NOT_INSTALLED, WAITING, Status

if TYPE_CHECKING:
    from ..kernels.status import BackEndStatus

_LOADER = "transformers.load-quantized"
_ANY_FORMAT = "every format"
_KERNEL_PATCHES = {"awq": "autoawq.fast-kernel", "auto_gptq": "auto-gptq.fast-kernel"}
_GAINS = {
    "transformers.fast-generate": "`generate` replays its steps as CUDA graphs, where the call allows that",
    "transformers.fused-decoding": "those steps use fused kernels",
    "transformers.grouped-experts": "the experts of an MoE block run together",
}

# Each library that loads a format by itself, and the patch that chooses its kernel.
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


def kernels(statuses: list[Status], broken: Collection[str]) -> list[dict[str, str]]:
    """`broken` are the modules that cannot be imported."""
    by_id = {status.id: status for status in statuses}
    rows = [_row(name, route, patch_id, _kernel(by_id[patch_id])) for name, route, patch_id in ROUTES]
    for method, name in _methods().items():
        rows.append(_row(name, "transformers", _LOADER, _through_transformers(method, by_id, broken)))
    return rows


def unknown_kernels(reason: str) -> list[dict[str, str]]:
    return [_row(*route, reason) for route in (*ROUTES, (_ANY_FORMAT, "transformers", _LOADER))]


def speed(statuses: list[Status]) -> list[str]:
    """What decides the speed of a model that runs on our layers."""
    back_end, by_id = _back_end(), {status.id: status for status in statuses}
    if isinstance(back_end, str):
        return []
    if back_end.gpu is None:
        slow = "slow: plain torch dequantizes each weight on every call, so a packed model saves memory, and no time"
        exception = "the exception is our loader's 4-bit layers, which decode faster than dense float32 ones"
        return [slow, exception] if back_end.has_int4_operator else [slow]
    return [
        "our Triton kernels multiply by packed weights without dequantizing them first",
        *(
            gain if by_id[patch_id].state == APPLIED else f"slower without {patch_id}, which is {by_id[patch_id].state}"
            for patch_id, gain in _GAINS.items()
        ),
    ]


def _row(name: str, route: str, patch_id: str, kernel: str) -> dict[str, str]:
    return {"format": name, "route": route, "patch": patch_id, "kernel": kernel}


def _methods() -> dict[str, str]:
    """Those that our loader reads, each with its title."""
    try:
        from ..checkpoints.dialects import DIALECTS  # imports torch, which may be missing or broken
    except Exception:
        return {"": _ANY_FORMAT}
    return {method: dialect.title for method, dialect in DIALECTS.items()}


def _through_transformers(method: str, by_id: dict[str, Status], broken: Collection[str]) -> str:
    if by_id[_LOADER].state != APPLIED:
        return _not_ours(by_id[_LOADER])
    from compat_patches.patches.transformers.loading.upstream import library_that_loads

    library = library_that_loads(method)
    if library is None or library in broken or active.kernels == "triton":
        return f"our loader reads it, and {_back_end()}"
    layers = _kernel(by_id[_KERNEL_PATCHES[library]]) if library in _KERNEL_PATCHES else f"{library}'s kernels run"
    return f"transformers' loader goes first, and then {layers}. If it does not fit the checkpoint, ours reads it"


def _kernel(status: Status) -> str:
    if status.state == APPLIED:
        return "; ".join(registry.remarks(status.id)) or status.reason
    return f"once it is imported, {_back_end()}" if status.state == WAITING else _not_ours(status)


def _not_ours(status: Status) -> str:
    if status.state == NOT_INSTALLED:
        return f"nothing, because {status.reason}"
    return f"none of ours ({status.state}: {status.reason})"


def _back_end() -> BackEndStatus | str:
    try:
        from ..kernels.status import back_end_status  # imports torch, which may be missing or broken

        return back_end_status(active.kernels)
    except Exception as error:
        return f"no kernel can run ({type(error).__name__}: {error})"
