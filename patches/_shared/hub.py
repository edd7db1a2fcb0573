"""Gives the loader the `Source` for a name: a folder, or one commit of a repository on the Hub."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub

from compat_patches.checkpoints.saving import recover
from compat_patches.checkpoints.source import ADAPTER_CONFIG, CONFIG, Source, Unreachable, leaves_folder
from compat_patches.engine.messages import summary_of
from compat_patches.engine.versions import is_at_least

hub_utils: Any = importlib.import_module("huggingface_hub.utils")  # every release has its errors there

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "subfolder", "token")


def source_for(name: object, options: Mapping[str, Any]) -> Source:
    """Takes the arguments of `from_pretrained` or `from_quantized`."""
    if name is not None and not os.path.exists(str(name)):
        return HubSource(str(name), options)
    source = Source(None if name is None else str(name), options, load_pickle)
    if source.folder:
        recover(source.folder)
    return source


def base_model(source: Source) -> Source:
    """The source of the model that this adapter was trained on, or this one if it is no adapter's."""
    # Where both are there, transformers follows the adapter too, except from a folder on release 5.
    is_folder_on_5 = not source.is_remote and is_at_least("transformers", "5")
    if source.find(CONFIG) and (is_folder_on_5 or not importlib.util.find_spec("peft")):
        return source
    with suppress(Unreachable):
        if (name := source.read_json(ADAPTER_CONFIG).get("base_model_name_or_path")) is not None:
            return source_for(name, source.options)
    return source


def require_base_in_reach(adapter: object, base: object) -> None:
    """An adapter in a folder may name any folder, as PEFT records them. One on the Hub may not."""
    if not os.path.exists(str(adapter)) and os.path.exists(str(base)) and leaves_folder(str(base)):
        raise ValueError(
            f"base_model_name_or_path in {ADAPTER_CONFIG} of {adapter} leads outside that repository, to a folder on "
            "this machine. If that is meant, load the folder, and pass the model to `PeftModel.from_pretrained`"
        )


def load_pickle(path: str) -> Any:
    return importlib.import_module("transformers.modeling_utils").load_state_dict(path)


class HubSource(Source):
    """Every file comes from the same commit as the first. Once the Hub has failed, only the cache is read."""

    is_remote = True
    name: str

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        super().__init__(name, options, load_pickle)
        self._hub = importlib.import_module("transformers.utils.hub")
        self._options = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
        if options.get("use_auth_token"):
            self._options.setdefault("token", options["use_auth_token"])
        self._fetched: dict[str, Path | None] = {}  # or `force_download` would fetch a file each time it is looked at
        self._asked_for: Any = options.get("revision") or "main"
        self.commit: str | None = None
        # The commit that the Auto classes read the config from. A caller's own config may be another revision's.
        if read := getattr(options.get("config"), "_commit_hash", None):
            is_asked_for = self._asked_for == "main" or read in str(self.cached(CONFIG))
            self.commit = read if is_asked_for and self.cached(CONFIG, read) else None

    @property
    def revision(self) -> Any:
        return self.commit or self._asked_for

    @property
    def is_offline(self) -> bool:
        return bool(self._options.get("local_files_only") or self._hub.is_offline_mode())

    def same_commit(self, must_bind: bool) -> dict[str, Any]:
        """The options that spare transformers from asking for the commit again. `_commit_hash` is only a hint."""
        if hasattr(self._asked_for, "resolved"):
            return {"revision": self._asked_for}
        if self.commit is None:
            return {}
        return {"_commit_hash": self.commit, **({"revision": self.commit} if must_bind else {})}

    def cached(self, file: str, commit: str | None = None) -> Path | None:
        cache = self._options.get("cache_dir") or getattr(self._hub, "TRANSFORMERS_CACHE", None)
        with suppress(ValueError):  # a name that no repository can have
            revision = commit or self.revision
            path = huggingface_hub.try_to_load_from_cache(self.name, self._in_repository(file), cache, revision)
            return Path(path) if isinstance(path, str) else None
        return None

    def list_files(self) -> list[str]:
        if self.is_offline or self.failure:
            return os.listdir(config.parent) if (config := self.cached(CONFIG)) else []
        try:
            files = huggingface_hub.list_repo_files(self.name, revision=self.revision, token=self._options.get("token"))
        except Exception as error:
            raise self.unreachable("the list of the files", error) from error
        return [name for file in files if file == self._in_repository(name := file.rpartition("/")[2])]

    def unreachable(self, what: str, error: BaseException) -> Unreachable:
        """Later failures only follow from the first, which is kept."""
        while error.__cause__ is not None:
            error = error.__cause__
        if self.failure is None:
            self.failure = Unreachable(
                f"Cannot get {what} of {self.name} from the Hub or its cache: {summary_of(error)}"
            )
        return self.failure

    def _in_repository(self, file: str) -> str:
        return "/".join(filter(None, [(self._options.get("subfolder") or "").strip("/"), file]))

    def _fetch(self, file: str) -> Path | None:
        if file not in self._fetched:
            self._fetched[file] = self._download(file)
        return self._fetched[file]

    def _download(self, file: str) -> Path | None:
        if self.commit is None and hasattr(self._hub, "resolve_revision"):
            access = {key: self._options.get(key) for key in ("token", "cache_dir", "local_files_only")}
            self._asked_for = self._hub.resolve_revision(self.name, self._asked_for, **access)
            self.commit = getattr(self._asked_for, "resolved", None)
        options = {**self._options, "revision": self.revision, "_commit_hash": self.commit}
        if self.failure:
            options.update(local_files_only=True, force_download=False)
        try:
            path = self._hub.cached_file(self.name, file, **options)
        except Exception as error:
            if self._means_absence(error):
                return None
            raise self.unreachable(file, error) from error
        self.commit = self._hub.extract_commit_hash(path, self.commit)
        return Path(path) if path else None

    @staticmethod
    def _means_absence(error: Exception) -> bool:
        """transformers raises a plain OSError either way. It has a cause if the Hub did not answer the question."""
        if error.__cause__ is None:
            return type(error) is OSError and error.errno is None
        is_local = isinstance(error.__cause__, hub_utils.LocalEntryNotFoundError)
        return isinstance(error.__cause__, hub_utils.EntryNotFoundError) and not is_local
