"""Keeps each self-check's verdict in Triton's cache, beside the compiled kernels: one small file for each variant.

Its place is a digest of all that the verdict depends on: the card, Triton's release, our source, the variant, and the
binary, which covers ptxas. The cache writes a file under another name and then renames it, so processes can share it.
A verdict that cannot be read or written only means that the check runs again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager

from ...device import GpuInfo
from .compiled import CompiledKernel


def read(variant: CompiledKernel, gpu: GpuInfo) -> str | None:
    """What was wrong with it: empty for nothing, and None if it has not been checked."""
    with contextlib.suppress(OSError, ValueError):
        path = _folder(gpu).get_file(_file_name(variant))
        verdict = path and json.loads(Path(path).read_bytes())
        if isinstance(verdict, dict) and verdict.get("variant") == str(variant):
            return fault if isinstance(fault := verdict.get("fault"), str) else None
    return None


def write(variant: CompiledKernel, gpu: GpuInfo, fault: str) -> None:
    with contextlib.suppress(OSError):
        _folder(gpu).put(json.dumps({"variant": str(variant), "fault": fault}).encode(), _file_name(variant))


def _folder(gpu: GpuInfo) -> Any:
    return get_cache_manager(hashlib.sha256(f"{gpu} {triton.__version__} {_source_digest()}".encode()).hexdigest())


def _file_name(variant: CompiledKernel) -> str:
    return f"{variant.name}-{hashlib.sha256(str(variant).encode() + variant.binary).hexdigest()[:32]}.json"


@functools.cache
def _source_digest() -> str:
    """The binary leaves out the code that launches a kernel, and its check."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
