"""Looks at what a call of `from_pretrained` names, before any model is built."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from compat_patches.checkpoints.dialects import Scheme
from compat_patches.checkpoints.files import Checkpoint, Source, open_checkpoint
from compat_patches.checkpoints.settings import declared_in, method_of, nested_in, read_scheme
from compat_patches.checkpoints.values import faults_in_values

from .upstream import asks_for_upstream


class Found(NamedTuple):
    """A checkpoint of one of our dialects."""

    source: Source
    declared: dict[str, Any]  # the settings that transformers sees in the model's config
    requested: dict[str, Any]  # the caller's `quantization_config`
    scheme: Scheme
    contradictions: list[str]
    checkpoint: Checkpoint

    def faults(self) -> Iterator[str]:
        """Why no loader may take it. The values can only be judged by sound settings."""
        of_settings = [*self.contradictions, *self.scheme.faults()]
        yield from of_settings
        if not of_settings and not self.scheme.unsupported():
            yield from faults_in_values(self.checkpoint, self.scheme)


def find_packed(source: Source) -> Found | str:
    """Or why the checkpoint is none of our business. Whatever is wrong with such a one, transformers will say."""
    options = source.options
    config, request = options.get("config"), options.get("quantization_config")
    if options.get("gguf_file"):
        return "it is a GGUF file"
    try:
        if not hasattr(config, "to_dict"):  # the Auto classes have read it, and followed an adapter to its model
            source = source.base_model()
            config = (source.renamed(config) if config else source).read_json("config.json")
        declared, requested = declared_in(config), declared_in({"quantization_config": request})
        settings = declared or nested_in(config)
    except (OSError, AttributeError):
        return "its config cannot be read"

    # Settings elsewhere may have been left with a dense model, so only the tensors can tell.
    try:
        read = read_scheme(source, settings)
    except OSError:
        if declared or _packed_checkpoint(source, []):
            raise
        read = None
    if read is None:
        return f"its method is {method_of(settings)}" if settings else "it is not quantized"
    scheme, contradictions = read
    if reason := scheme.out_of_scope() or asks_for_upstream(scheme, declared, request):
        return reason
    checkpoint = (open_checkpoint if declared else _packed_checkpoint)(source, scheme.base_names)
    if checkpoint is None:
        return "it is not quantized"
    return Found(source, declared, requested, scheme, contradictions, checkpoint)


def _packed_checkpoint(source: Source, base_names: list[str]) -> Checkpoint | None:
    try:
        checkpoint = open_checkpoint(source, base_names)
    except OSError:
        return None
    return checkpoint if checkpoint.packed_layers else None
