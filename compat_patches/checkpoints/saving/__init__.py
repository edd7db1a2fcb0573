"""Replaces the model in a folder, so that a load never finds a mixture of two.

Each saver writes into a working folder of its own. Then, holding the folder's lock, it exchanges the files.
`exchange` does that, `replaced` says which files go, and `earlier_release` repairs what 0.2.0 left when it was killed.
This file imports no torch, since `recover` runs whenever transformers reads a config.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ..source import CONFIG
from . import earlier_release
from .exchange import WORK_PREFIX, CannotRepair, exchange, finish_or_undo, flush, unfinished_work

_LOCK = ".compat-patches.lock"


@contextmanager
def replacing_model(folder: str | os.PathLike[str], variant: str | None = None) -> Iterator[Path]:
    """Yields an empty folder to save into. A save without a config is not the main process's, and is dropped.

    The folder is not locked while the caller writes, which may wait for other ranks that save there too.
    """
    from .replaced import files_to_remove  # imports torch

    folder = Path(folder).absolute()
    was_there = folder.exists()
    try:
        with _working_folder(folder) as work:
            yield work / "new"
            if (work / "new" / CONFIG).exists():
                flush((work / "new").rglob("*"))
                with _locked(folder):
                    with suppress(CannotRepair):
                        _repair(folder)
                    exchange(folder, work, files_to_remove(folder, work / "new", variant))
                    earlier_release.set_aside(folder)
                    _remove_abandoned(folder, has_saved=True)
    except BaseException:
        if not was_there:
            with suppress(OSError):  # another process is saving there
                folder.rmdir()
        raise


def has_killed_save(folder: Path) -> bool:
    with suppress(OSError):
        return any(name.startswith((WORK_PREFIX, earlier_release.WORK_PREFIX)) for name in os.listdir(folder))
    return False


def recover(folder: Path) -> None:
    """Makes the folder's model whole if a save was killed there, and waits for one that is moving its files in."""
    if unfinished_work(folder) or earlier_release.unfinished_work(folder):
        try:
            with _locked(folder):
                _repair(folder)
        except CannotRepair:
            raise
        except OSError as error:
            raise OSError(
                f"A save into {folder} was killed while its files moved, and the folder cannot be repaired: {error}. "
                "To recover the model, copy the folder with its hidden files to where you can write, and load that."
            ) from None


def _repair(folder: Path) -> None:
    if work := unfinished_work(folder):
        finish_or_undo(folder, work)
    earlier_release.undo(folder)


@contextmanager
def _working_folder(folder: Path) -> Iterator[Path]:
    """Its own lock tells other savers that it is in use. The system releases that if the process is killed."""
    with ExitStack() as held:
        with _locked(folder):
            _remove_abandoned(folder, has_saved=False)
            work = Path(tempfile.mkdtemp(prefix=WORK_PREFIX, dir=folder))
            held.callback(_remove_unless_needed, folder, work)
            held.enter_context(_lock_in(work))
        (work / "new").mkdir()
        yield work


def _remove_unless_needed(folder: Path, work: Path) -> None:
    if unfinished_work(folder) != work:  # else the old model could not be put back, and part of it is there
        shutil.rmtree(work, ignore_errors=True)


def _remove_abandoned(folder: Path, has_saved: bool) -> None:
    """One that holds part of an earlier model stays until a save has succeeded."""
    for work in folder.glob(f"{WORK_PREFIX}*"):
        with suppress(OSError):  # it is in use, or is another user's
            if not work.is_symlink() and (has_saved or not (work / "old").exists()):
                with _lock_in(work).acquire(timeout=0):
                    pass
                shutil.rmtree(work)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock's file is removed at the end. A saver that then locks the removed file starts over."""
    path = folder / _LOCK
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        lock, before = _lock_in(folder), _identity(path)
        with lock:
            if before is not None and before == _identity(path):
                try:
                    yield
                finally:
                    with suppress(OSError):
                        path.unlink()
                return


def _lock_in(folder: Path) -> FileLock:
    if (path := folder / _LOCK).is_symlink() or path.is_fifo():  # filelock may empty the file that a link leads to
        path.unlink()
    path.open("a").close()
    return FileLock(path)


def _identity(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_ino
    return None
