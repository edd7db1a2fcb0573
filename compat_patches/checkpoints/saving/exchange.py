"""Moves a finished save from its working folder into the model's. A kill at any step can be repaired.

1. config.json gives way to a notice, which no loader takes for a config. A model put there later overwrites it.
2. What the save replaces moves to `old/`.
3. `new/` is renamed `ready/`.
4. Its files move into the folder, config.json last.

So while the notice stands, `ready/` completes the new model if it exists, and otherwise `old/` completes the old one.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from ..source import CONFIG, stays_inside

WORK_PREFIX = ".compat-patches-save-"
_HEADING = "A save into this folder has not finished."
_NOTICE = f"""{_HEADING} If it was killed, load the folder after `import compat_patches`, which repairs it.
Or move here the files in {{0}}/ready if that exists, and otherwise those in {{0}}/old.
"""
_WEIGHTS = (".safetensors", ".bin")


class CannotRepair(OSError):
    """Only the user can tell which files make the model. A save may go on, since it brings a whole one."""


def exchange(folder: Path, work: Path, removed: Collection[str]) -> None:
    """After an error, the folder is as it was."""
    new, old, ready = work / "new", work / "old", work / "ready"
    names = files_under(new)
    leaving = [name for name in _in_order({*removed, *names} - {CONFIG}) if _is_file(folder / name)]
    _keep_modes(folder, new, names, [name for name in removed if name.endswith(_WEIGHTS)])
    old.mkdir()
    if _is_file(folder / CONFIG):
        shutil.copy2(folder / CONFIG, old / CONFIG, follow_symlinks=False)
    (work / "notice").write_text(_NOTICE.format(work.name), encoding="utf-8")
    flush([old / CONFIG, work / "notice"])
    try:
        (work / "notice").replace(folder / CONFIG)
        move(reversed(leaving), folder, old)
        new.rename(ready)
        move(names, ready, folder)
    except BaseException:
        if unfinished_work(folder) == work:
            if ready.exists():
                move([name for name in reversed(names) if not _is_file(ready / name)], folder, ready)
                ready.rename(new)
            finish_or_undo(folder, work)
        raise


def unfinished_work(folder: Path) -> Path | None:
    """The working folder that the notice names, if config.json is one."""
    with suppress(OSError, ValueError):
        if (folder / CONFIG).is_file():
            with (folder / CONFIG).open("rb") as file:
                start = file.read(1000).decode("latin-1")
            if start.startswith(_HEADING) and (name := re.search(rf"{re.escape(WORK_PREFIX)}\w+", start)):
                return folder / name[0]
    return None


def finish_or_undo(folder: Path, work: Path) -> None:
    whole = work / ("ready" if (work / "ready").exists() else "old")
    if not is_own_folder(work, whole):
        raise CannotRepair(
            f"A save into {folder} was killed while its files moved, and part of the model is in {work.name}, which "
            "is gone. To recover, bring that hidden folder back, or put a whole model there."
        )
    names = files_under(whole)
    move(names, whole, folder)
    if CONFIG not in names:  # the folder had no model
        (folder / CONFIG).unlink()


def move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        if not stays_inside(source, name) or not stays_inside(target, name):
            raise OSError(f"{Path(name).parent} is a link that leads out of the model's folder")
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)


def files_under(folder: Path) -> list[str]:
    return _in_order([path.relative_to(folder).as_posix() for path in folder.rglob("*") if _is_file(path)])


def is_own_folder(*paths: Path) -> bool:
    """A downloaded folder may hold links to anywhere."""
    return all(path.is_dir() and not path.is_symlink() for path in paths)


def flush(paths: Iterable[Path]) -> None:
    """Or a power cut could leave a name with no content."""
    for path in paths:
        if path.is_file() and not path.is_symlink() and os.access(path, os.W_OK):
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _in_order(names: Collection[str]) -> list[str]:
    """An index follows its shards, for a caller who brings a config of their own."""
    return sorted(names, key=lambda name: (name == CONFIG, name.endswith(".json"), name))


def _is_file(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def _keep_modes(folder: Path, new: Path, names: list[str], old_weights: list[str]) -> None:
    """A file gets the mode and group of the one that it replaces. Weights of any name get the old weights'."""
    for name in names:
        models = [folder / each for each in (name, *(old_weights if name.endswith(_WEIGHTS) else ()))]
        if model := next(filter(Path.is_file, models), None):
            with suppress(OSError):  # some file systems have neither
                (new / name).chmod(model.stat().st_mode & 0o777)
                if hasattr(os, "chown"):
                    os.chown(new / name, -1, model.stat().st_gid)
