"""Reads one file of tensors: all of them as a memory map, their shapes alone, or a few by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ..engine.versions import is_at_least
from .limits import MAX_TENSORS_IN_A_FILE, parse_json

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LFS_POINTER = b"version "  # how such a file starts
_DTYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}


def map_tensors(path: Path) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        keys = file.keys()
        _require_few(len(keys), path)
        return {key: file.get_tensor(key) for key in keys}


def copy_tensors(path: Path, keys: Iterable[str]) -> dict[str, Tensor]:
    """Nothing of the file stays mapped."""
    if is_at_least("safetensors", "0.8"):
        with safe_open(path, "pt", backend="pread") as file:
            return {key: file.get_tensor(key) for key in keys}
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key).clone() for key in keys}


def list_tensors(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        return read_header(file.read, path.stat().st_size, path)


def read_header(read: Callable[[int], bytes], size: int, file: object) -> dict[str, Tensor]:
    """A safetensors file's tensors, on the meta device. `read(n)` gives its next n bytes, and it has `size` in all."""
    start = read(8)
    length = int.from_bytes(start, "little")
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise unreadable(file, start, "its header is longer than the file")
    try:
        header = parse_json(read(length), "its header", max_values=_MAX_HEADER_BYTES)
        header.pop("__metadata__", None)
        needed = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        if size != needed:
            raise OSError(f"it has {size:,} bytes, and its header says {needed:,}")
        tensors = {} if len(header) > MAX_TENSORS_IN_A_FILE else {key: _empty(**e) for key, e in header.items()}
    except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise unreadable(file, start, error) from None
    _require_few(len(header), file)
    return tensors


def unreadable(file: object, start: bytes, reason: object) -> OSError:
    """`start` is the file's first bytes."""
    if start.startswith(_LFS_POINTER):
        return OSError(
            f"{file} is a Git LFS pointer, not the file that it stands for. Run `git lfs pull` in its folder."
        )
    return OSError(f"Cannot read {file}, which may be truncated or damaged: {reason}")


def _empty(dtype: str, shape: list[int], data_offsets: list[int], **_: object) -> Tensor:
    """A type that torch lacks, or that is narrower than a byte, is given as bytes."""
    if known := getattr(torch, _DTYPES.get(dtype, ""), None):
        return torch.empty(shape, dtype=known, device="meta")
    row = (data_offsets[1] - data_offsets[0]) // max(1, math.prod(shape[:-1]))
    return torch.empty(*shape[:-1], row, dtype=torch.uint8, device="meta")


def _require_few(count: int, file: object) -> None:
    if count > MAX_TENSORS_IN_A_FILE:
        raise ValueError(f"{file} has {count:,} tensors, and the limit for one file is {MAX_TENSORS_IN_A_FILE:,}")
