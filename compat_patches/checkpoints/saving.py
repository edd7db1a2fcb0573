"""Replaces the model in a folder, so that at every moment the folder holds a whole model: the old one or the new.

    .saving-0/new/   the save is written here
    .saving-0/old/   then come hard links to all that it will replace or remove

The new files are then moved into the folder, config.json last. Until that one has moved, `old` is the folder's model:
an error puts it back, and after a kill it is what gets loaded, and what the next save starts by putting back.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .settings import SETTINGS_FILES

_CONFIG = "config.json"
_ADDED = "added.txt"  # lists the files that the save brings


@contextmanager
def replacing_model(folder: str | os.PathLike[str], variant: str | None = None) -> Iterator[Path]:
    """Yields an empty folder to save into. Other variants of the weights, and the user's own files, are left alone."""
    folder = Path(folder)
    work = folder / f".saving-{os.environ.get('RANK', 0)}"  # the processes of one job may all save
    _undo(folder, work)
    was_there = folder.exists()
    (work / "new").mkdir(parents=True)
    try:
        yield work / "new"
        _move_in(folder, work, variant)
    except BaseException:
        _undo(folder, work)
        if not was_there:
            with suppress(OSError):  # another process is saving there
                folder.rmdir()
        raise
    _undo(folder, work)


def model_before_killed_save(folder: Path) -> Path | None:
    """Where the folder's model is, if a save was killed while it moved its files in."""
    with suppress(OSError, ValueError):  # a name that is no path
        for work in filter(_is_unfinished, folder.glob(".saving-*")):
            if (work / "old" / _CONFIG).exists():
                return work / "old"
    return None


def _move_in(folder: Path, work: Path, variant: str | None) -> None:
    new = sorted(_files_under(work / "new"), key=lambda name: name == _CONFIG)
    # A save without a config is another process's share, and the main one decides what is stale.
    stale = _model_files(folder, variant) - set(new) if _CONFIG in new else set()
    for name in new:
        _flush(work / "new" / name)
    (work / _ADDED).write_text("\n".join(name for name in new if not (folder / name).exists()), encoding="utf-8")
    (work / "linking").mkdir()
    for name in {*stale, *new}:
        if (folder / name).is_file():
            _link_or_copy(folder / name, work / "linking" / name)
    (work / "linking").rename(work / "old")
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (work / "new" / name).replace(folder / name)


def _undo(folder: Path, work: Path) -> None:
    """Puts the old model back unless the new one is all there, and clears up. It can itself be interrupted."""
    if _is_unfinished(work):
        for name in (work / _ADDED).read_text(encoding="utf-8").splitlines():
            (folder / name).unlink(missing_ok=True)
        for name in _files_under(work / "old"):
            (work / "link").unlink(missing_ok=True)
            _link_or_copy(work / "old" / name, work / "link")
            (work / "link").replace(folder / name)
        (work / "old").rename(work / "restored")
    shutil.rmtree(work, ignore_errors=True)


def _is_unfinished(work: Path) -> bool:
    return (work / "old").exists() and (work / "new" / _CONFIG).exists()


def _model_files(folder: Path, variant: str | None) -> set[str]:
    """Those that some loader would take for the folder's weights, their index or their settings."""
    infix = re.escape(f".{variant}") if variant else ""
    stem = rf"(model|pytorch_model|autogptq_model|gptq_model-\d+bit--?\d+g){infix}(-\d+-of-\d+)?\.(safetensors|bin)"
    index = rf"(model|pytorch_model|gptq_model-\d+bit--?\d+g)\.(safetensors|bin)\.index{infix}\.json"
    names = {path.name for path in folder.iterdir()}
    found = {name for name in names if name in SETTINGS_FILES or re.fullmatch(f"{stem}|{index}", name)}
    for name in [name for name in found if ".index" in name]:  # its shards may have any names
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            found |= names.intersection(json.loads((folder / name).read_bytes())["weight_map"].values())
    return found


def _files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:  # a file system without hard links
        shutil.copyfile(source, target)


def _flush(path: Path) -> None:
    """Or a power cut could leave the new name with no content."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
