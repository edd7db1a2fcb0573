"""Reads a checkpoint on the Hub without its weights: the tensors have shapes and types, but no values."""

from __future__ import annotations

import huggingface_hub

from compat_patches.checkpoints.files import Checkpoint, read_file
from compat_patches.checkpoints.source import Source
from compat_patches.checkpoints.tensor_files import read_header

from ..._shared.hub import HubSource, hub_utils

_TIMEOUT_S = 10


class NoHeader(Exception):
    """The tensors cannot be listed without a download."""


def read_header_only(source: Source, file: str) -> Checkpoint | None:
    """A file that is on this machine is read as a load would read it."""
    if not isinstance(source, HubSource) or source.is_offline or source.failure or source.cached(file):
        return read_file(source, file)
    url = huggingface_hub.hf_hub_url(source.name, file, revision=source.revision)
    try:
        size = huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_S).size or 0
    except hub_utils.EntryNotFoundError:
        return None
    except Exception as error:
        raise source.unreachable(file, error) from error
    if not file.endswith(".safetensors"):
        raise NoHeader(f"{file} is a pickle, which has no header")
    position = 0

    def read(count: int) -> bytes:
        nonlocal position
        headers = {**hub_utils.build_hf_headers(), "Range": f"bytes={position}-{position + count - 1}"}
        try:
            response = hub_utils.get_session().get(url, headers=headers, timeout=_TIMEOUT_S)
            hub_utils.hf_raise_for_status(response)
        except Exception as error:
            raise source.unreachable(file, error) from error
        position += count
        return bytes(response.content[:count])

    return Checkpoint(file, read_header(read, size, f"{file} of {source.name}"))
