"""Gives the loader's `Source` transformers' way of finding files, in a folder or on the Hub."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from typing import Any

from compat_patches.checkpoints.files import Source

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def source_for(name: object, options: Mapping[str, Any]) -> Source:
    """Takes the arguments of `from_pretrained` or `from_quantized`."""
    hub_options = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
    if options.get("use_auth_token"):
        hub_options.setdefault("token", options["use_auth_token"])

    @functools.cache  # or `force_download` would fetch a file each time that it is looked at
    def fetch(name: str, file: str) -> Any:
        cached_file = importlib.import_module("transformers.utils.hub").cached_file
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub_options)

    def load_pickle(path: str) -> Any:
        return importlib.import_module("transformers.modeling_utils").load_state_dict(path)

    return Source(None if name is None else str(name), options, fetch, load_pickle)
