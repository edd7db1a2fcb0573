"""Repairs a folder in which a save by release 0.2.0 was killed. Nothing of the folder's is deleted.

That release wrote to `.saving-RANK/new`, listed the names that it would add in `added.txt`, and linked all that it
would replace or remove into `old/`. It then moved its files in, config.json last.
"""

from __future__ import annotations

import filecmp
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from ...engine.messages import warn_once
from ..source import CONFIG, SETTINGS_FILES
from .exchange import CannotRepair, files_under, is_own_folder, move

WORK_PREFIX = ".saving-"
_ADDED = "added.txt"
_WEIGHTS = re.compile(r".*\.(safetensors|bin)(\.index(\..+)?\.json)?")


def unfinished_work(folder: Path) -> list[Path]:
    """Latest first. Empty if a model has been put there since."""
    works = [w for w in _works(folder) if is_own_folder(w / "old", w / "new") and (w / "new" / CONFIG).is_file()]
    works = [work for work in works if (work / _ADDED).is_file()]
    killed = max(((work / part).stat().st_mtime_ns for work in works for part in ("", "old", "new")), default=0)
    works = [work for work in works if _has_same_config(folder, work, killed)]
    return sorted(works, key=lambda work: -(work / _ADDED).stat().st_mtime_ns)


def undo(folder: Path) -> None:
    """Puts the old model back. What the save had moved in returns to `new/`."""
    if works := unfinished_work(folder):
        for work in works:
            old = [name for name in files_under(work / "old") if name != CONFIG]
            added = set(os.fsdecode((work / _ADDED).read_bytes()).splitlines()).intersection(os.listdir(folder))
            added = {name for name in added if name in SETTINGS_FILES or _WEIGHTS.fullmatch(name)}
            move([name for name in {*added, *old} if (folder / name).is_file()], folder, work / "new")
            move(old, work / "old", folder)
        set_aside(folder)


def set_aside(folder: Path) -> None:
    """`old/` may hold the only copy of other quantizations, which that release took to be stale."""
    for work in _works(folder):
        if (work / "old").exists():
            kept = tempfile.mkdtemp(prefix=".killed-save-", dir=folder)
            work.rename(Path(kept, work.name))
            warn_once(f"What a killed save had left in {folder} is now in {kept}. Delete it unless you need it.")
        else:
            shutil.rmtree(work, ignore_errors=True)


def _works(folder: Path) -> list[Path]:
    with suppress(OSError, ValueError):  # a name that is no path
        works = folder.glob(f"{WORK_PREFIX}*")
        return [work for work in works if work.name.removeprefix(WORK_PREFIX).isdigit() and is_own_folder(work)]
    return []


def _has_same_config(folder: Path, work: Path, killed: int) -> bool:
    """Whether nobody has written config.json since the kill. A write in place also changes its link in `old/`."""
    config, before = folder / CONFIG, work / "old" / CONFIG
    if not (config.is_file() and before.is_file()):
        return not config.exists()
    if not filecmp.cmp(config, before, shallow=False):
        return False
    times, listed = config.stat(), (work / _ADDED).stat()
    if times.st_mtime_ns > killed and not config.samefile(before):  # as after a copy of the whole folder, too
        raise CannotRepair(
            f"A save into {folder} was killed while its files moved. To recover the model from before it, load "
            f"{work / 'old'}. If you have put a whole model into the folder since, move {work.name} away."
        )
    was_copied = listed.st_ctime_ns != listed.st_mtime_ns  # and then no ctime says when a file was written
    return (times.st_mtime_ns if was_copied else max(times.st_mtime_ns, times.st_ctime_ns)) <= killed
