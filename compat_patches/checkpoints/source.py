"""Where a checkpoint's files are, and what they may be called. This file imports no torch."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from .limits import MAX_SETTINGS_BYTES, read_json

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
# auto-round writes the last as a copy of what config.json says, so it is not looked for where that says nothing.
SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
SHARD = re.compile(r"-\d+-of-\d+\.(safetensors|bin)$")
_DECLARATION = (b'"quantization_config"', b"\\u005", b"\\u006", b"\\u007")  # JSON may spell a letter as an escape


class Unreachable(OSError):
    """A file cannot be fetched, and it is not known to be absent."""


class Source:
    """A folder. `options` are those of the call of `from_pretrained`. `load_pickle` may refuse one as unsafe."""

    is_remote = False
    failure: Unreachable | None = None  # the first, if any file could not be fetched

    def __init__(self, name: str | None, options: Mapping[str, Any], load_pickle: Callable[[str], Any]) -> None:
        self.name, self.options, self.load_pickle = name, options, load_pickle

    @property
    def folder(self) -> Path | None:
        return None if self.name is None else Path(self.name, self.options.get("subfolder") or "")

    def find(self, file: str) -> Path | None:
        """None if there is no such file."""
        self.require_inside(file, "the checkpoint")
        return self._fetch(file)

    def list_files(self) -> list[str]:
        return os.listdir(self.folder) if self.folder and os.path.isdir(self.folder) else []

    def read_json(self, file: str, max_bytes: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(file)
        return read_json(path, max_bytes) if path else {}

    def is_inside(self, file: object) -> bool:
        """A file may itself be a link to anywhere, as those in the Hub's cache are. A folder on the way may not."""
        if not isinstance(file, str) or not file.isprintable() or leaves_folder(file):
            return False
        return self.is_remote or self.folder is None or stays_inside(self.folder, file)

    def require_inside(self, file: object, named_by: str) -> None:
        if not self.is_inside(file):
            raise ValueError(f"{named_by} names the file {file!r:.200}, which is outside the model's folder")

    def _fetch(self, file: str) -> Path | None:
        return self.folder / file if self.folder and os.path.isfile(self.folder / file) else None


def leaves_folder(name: str) -> bool:
    path = PureWindowsPath(name)  # which takes both kinds of slash
    return bool(path.anchor) or ".." in path.parts


def stays_inside(folder: Path, name: str) -> bool:
    return Path(os.path.realpath((folder / name).parent)).is_relative_to(os.path.realpath(folder))


def usual_names(variant: str | None, kinds: tuple[str, ...] = ("safetensors", "bin")) -> list[str]:
    """Of the weights and of their index, in the order in which transformers tries them."""
    infix, bases = f".{variant}" if variant else "", {"safetensors": "model", "bin": "pytorch_model"}
    return [name for k in kinds for name in (f"{bases[k]}{infix}.{k}", f"{bases[k]}.{k}.index{infix}.json")]


def names_from(base_names: list[str], kinds: tuple[str, ...] = ("safetensors", "bin")) -> list[str]:
    return [f"{base}.{kind}{index}" for base in base_names for kind in kinds for index in ("", ".index.json")]


def lone_weights(files: list[str]) -> list[str]:
    """The only safetensors file, whatever its name, unless it is one shard of several."""
    found = [file for file in files if file.endswith(".safetensors")]
    return found if len(found) == 1 and (not SHARD.search(found[0]) or "-of-00001." in found[0]) else []


def may_be_quantized(path: Path) -> bool:
    """Told without parsing, since a dense model's config has no limits."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(MAX_SETTINGS_BYTES), b"")
        is_declared = any(sign in block for block in blocks for sign in _DECLARATION)
    return is_declared or any(path.with_name(name).is_file() for name in SETTINGS_FILES)
