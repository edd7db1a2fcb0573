"""For the report: the GPUs, which kernel serves each weight format, and what that means for speed."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ..engine.registry import registry
from ..engine.settings import active
from ..record import APPLIED, NOT_INSTALLED, WAITING, Status

if TYPE_CHECKING:
    from ..kernels.status import BackEndStatus

Row = dict[str, Any]
LOADER = "transformers.load-quantized"
US = "compat_patches"  # as the owner of a row's `layers`
_ANY_FORMAT = "every format"
_KERNEL_PATCHES = {"awq": "autoawq.fast-kernel", "auto_gptq": "auto-gptq.fast-kernel"}
_GAINS = {
    "transformers.fast-generate": "CUDA graphs",
    "transformers.fused-decoding": "fused kernels",
    "transformers.grouped-experts": "grouped experts",
}

# Each library that has layers of its own for a format, and the patch that chooses their kernel.
ROUTES = (
    ("AWQ", "AutoAWQ", "autoawq.fast-kernel"),
    ("GPTQ", "auto-gptq", "auto-gptq.fast-kernel"),
    ("NF4, FP4", "bitsandbytes", "bitsandbytes.fast-kernel"),
    ("int8", "bitsandbytes", "bitsandbytes.weight-only-int8"),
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


def kernels(statuses: list[Status], broken: Collection[str]) -> list[Row]:
    """`broken` are the modules that cannot be imported."""
    by_id = {status.id: status for status in statuses}
    rows = [_row(name, route, patch_id, *_kernel(by_id[patch_id], broken)) for name, route, patch_id in ROUTES]
    for method, name in _methods().items():
        rows.append(_row(name, "transformers", LOADER, *_through_transformers(method, by_id, broken)))
    return rows


def unknown_kernels(reason: str) -> list[Row]:
    return [_row(*route, reason, None) for route in (*ROUTES, (_ANY_FORMAT, "transformers", LOADER))]


def speed(statuses: list[Status]) -> list[str]:
    """What decides the speed of a model that runs on our layers."""
    back_end, by_id = _back_end(), {status.id: status for status in statuses}
    if isinstance(back_end, str):
        return []
    if back_end.gpu is None:
        slow = f"dequantized at every call, because {back_end.obstacle}"
        if not back_end.has_int4_operator:
            return [f"slow: weights are {slow}"]
        fast = "fast: our loader's 4-bit layers keep up with dense ones here in bfloat16, but not in other dtypes"
        return [fast, f"slow: other weights are {slow}"]
    on = [gain for patch_id, gain in _GAINS.items() if by_id[patch_id].state == APPLIED]
    off = {gain: by_id[patch_id] for patch_id, gain in _GAINS.items() if gain not in on}
    return [
        f"fast: {back_end}",
        *([f"fast: `generate` has {', '.join(on)}"] if on else []),
        *(f"slow: `generate` has no {gain} ({status.id}: {status.reason})" for gain, status in off.items()),
    ]


def idle_gpu(has_gpu: bool) -> str | None:
    """Why an NVIDIA GPU of this machine does not run our kernels, and what to do."""
    back_end = _back_end()
    if isinstance(back_end, str) or back_end.gpu or active.kernels == "torch":
        return None
    builds = sys.modules["torch"].version
    if has_gpu and builds.cuda:
        needs = "Triton 3.0 or later, a C compiler and Python's headers"
        return f"our kernels do not run, because {back_end.obstacle}. They need {needs}"
    if not builds.cuda and shutil.which("nvidia-smi"):
        return "this machine has NVIDIA's driver, and torch was built without CUDA. Install a CUDA build of torch"
    return None


def _row(name: str, route: str, patch_id: str, kernel: str, layers: str | None) -> Row:
    return {"format": name, "route": route, "patch": patch_id, "kernel": kernel, "layers": layers}


def _methods() -> dict[str, str]:
    """Those that our loader reads, each with its title."""
    try:
        from ..checkpoints.dialects import DIALECTS  # imports torch, which may be missing or broken
    except Exception:
        return {"": _ANY_FORMAT}
    return {method: dialect.title for method, dialect in DIALECTS.items()}


def _through_transformers(method: str, by_id: dict[str, Status], broken: Collection[str]) -> tuple[str, str | None]:
    """What runs, and whose code multiplies."""
    if by_id[LOADER].state != APPLIED:
        return _not_ours(by_id[LOADER]), None
    from compat_patches.patches.transformers.loading.upstream import library_that_loads

    library = library_that_loads(method)
    if library is None or library in broken:
        return f"our loader reads it, and {_back_end()}", US
    return f"transformers' loader goes first, with {library}'s layers. If it does not fit, ours reads it", library


def _kernel(status: Status, broken: Collection[str]) -> tuple[str, str | None]:
    if status.state == APPLIED:
        is_usable = all(status.id != _KERNEL_PATCHES.get(library) for library in broken)
        return "; ".join(registry.remarks(status.id)) or status.reason, US if is_usable else None
    return f"once it is imported, {_back_end()}" if status.state == WAITING else _not_ours(status), None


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
