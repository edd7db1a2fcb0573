"""Compares a variant of a kernel with its reference, on the GPU and with the compiler that the user really has."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from ....engine.settings import active
from ...device import GpuInfo
from . import registry, verdicts
from .compiled import CompiledKernel
from .failures import cause_unless_fatal
from .trial import Mismatch, Trial


def known_fault(variant: CompiledKernel, gpu: GpuInfo) -> str | None:
    """Empty if it is known to be right, and None if it has yet to be checked."""
    fault = verdicts.read(variant, gpu) if gpu.needs_self_check else ""
    return None if fault and active.strict else fault  # a new check will raise


def find_faults(
    variants: Sequence[CompiledKernel], device: torch.device, gpu: GpuInfo, stream_of: Callable[[], int]
) -> list[str]:
    """What is wrong with each, if anything. They must be built, and no graph may be capturing.

    The checks get a thread of their own. Inference mode, autocast, the default device and all other modes of torch
    belong to a thread, so the caller's neither disturb the checks nor see them.
    """
    stream = None if gpu.interpreted else torch.cuda.current_stream(device)

    def fault_of(variant: CompiledKernel) -> str:
        if stream is not None:
            torch.cuda.set_device(device)
            torch.cuda.set_stream(stream)
        try:
            with torch.device("cpu"):  # `set_default_tensor_type` reaches every thread
                registry.entries[variant.name].check(Trial(variant, device, gpu, stream_of()))
        except Mismatch as mismatch:
            verdicts.write(variant, gpu, str(mismatch))
            if active.strict:
                raise Mismatch(f"{variant} failed its self-check: {mismatch}") from None
            return str(mismatch)
        except Exception as error:  # which may pass, so it is no verdict
            return cause_unless_fatal(error)
        verdicts.write(variant, gpu, "")
        return ""

    with contextlib.ExitStack() as stack:
        if not gpu.interpreted and (mode := torch.cuda.get_sync_debug_mode()):  # which is for the whole process too
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        return list(stack.enter_context(ThreadPoolExecutor(1)).map(fault_of, variants))
