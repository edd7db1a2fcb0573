"""Makes `from_quantized` of AutoAWQ and of auto-gptq refuse what `from_pretrained` refuses.

Both build an empty packed model and hand it to accelerate, which loads what it finds and says nothing of the rest.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from compat_patches.checkpoints.build import checked_storage
from compat_patches.checkpoints.checks import faults_of_fit, faults_of_gaps, refusals_of, refuse
from compat_patches.checkpoints.dialects import DIALECTS, Scheme
from compat_patches.checkpoints.files import Checkpoint, open_checkpoint
from compat_patches.checkpoints.patterns import faults_of_patterns
from compat_patches.checkpoints.settings import declared_in, read_scheme
from compat_patches.checkpoints.source import CONFIG
from compat_patches.checkpoints.values import faults_in_values
from compat_patches.formats.storage import Storage

from ..._shared.hub import source_for
from .names import names_in_model, unfilled


class Checked(NamedTuple):
    scheme: Scheme | None  # None if the caller gave the settings, or the packing is one that only the library reads
    checkpoint: Checkpoint
    storages: dict[str, Storage]


def check_before_loading(
    model: Any, weights: str | os.PathLike[str], method: str, spare: Collection[str] = ()
) -> Checked:
    """`weights` is a folder or a file in it. `spare` are tensors of the model that are right without being loaded."""
    path = Path(weights)
    source = source_for(path if path.is_dir() else path.parent, {})
    with refusals_of(source.name):
        config = source.read_json(CONFIG)
        read = read_scheme(source, declared_in(config))
        if read is not None:
            refuse(*read[1], *filter(None, [read[0].out_of_scope()]))
            refuse(*faults_of_patterns(read[0].values, (path for path, _ in model.named_modules())))
            refuse(*read[0].faults())
        scheme = read[0] if read and read[0].method == method and not read[0].unsupported() else None
        checkpoint = open_checkpoint(source, [], None if path.is_dir() else path.name)
        refuse(*faults_in_values(checkpoint, scheme or DIALECTS[method]({})))
        # The libraries rename nothing.
        names = {key: key for key in names_in_model(model, checkpoint.tensors, {}, config)}
        if read and (unsupported := read[0].unsupported()) and any(faults_of_fit(model, checkpoint, names)):
            refuse(unsupported)
        refuse(*faults_of_fit(model, checkpoint, names))
        refuse(*faults_of_gaps(unfilled(model, {*names, *spare})))
        return Checked(scheme, checkpoint, dict(_storages(model, checkpoint, scheme)) if scheme else {})


def _storages(model: Any, checkpoint: Checkpoint, scheme: Scheme) -> Iterator[tuple[str, Storage]]:
    for key, layer in model.named_modules():
        if (tensors := checkpoint.packed_layers.get(key)) is not None:
            is_auto_gptq = hasattr(layer, "infeatures")
            k, n = (layer.infeatures, layer.outfeatures) if is_auto_gptq else (layer.in_features, layer.out_features)
            yield key, checked_storage(key, k, n, tensors, scheme)
