"""A source on the Hub whose tensors have shapes and types but no values, so that no weights are downloaded."""

from __future__ import annotations

import huggingface_hub
import torch
from huggingface_hub import constants, errors
from safetensors.torch import _TYPES
from torch import Tensor

from compat_patches.checkpoints.files import Source


class NoHeader(Exception):
    """The tensors cannot be listed without a download."""


class HeadersOnly(Source):
    def read_tensors(self, file: str) -> dict[str, Tensor] | None:
        if constants.HF_HUB_OFFLINE:  # only the cache is there to read
            return super().read_tensors(file)
        name, revision = str(self.name), self.options.get("revision")
        if not huggingface_hub.file_exists(name, file, revision=revision):
            return None
        if not file.endswith(".safetensors"):
            raise NoHeader(f"{file} is a pickle, which has no header")
        try:
            header = huggingface_hub.parse_safetensors_file_metadata(name, file, revision=revision)
        except errors.SafetensorsParsingError as error:
            raise OSError(f"Cannot read {file} of {name}, which may be truncated or damaged: {error}") from None
        tensors = header.tensors.items()
        return {key: torch.empty(info.shape, dtype=_TYPES[info.dtype], device="meta") for key, info in tensors}
