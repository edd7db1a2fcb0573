"""Turns the patches on without a change to any script: for one command, or for this environment."""

from __future__ import annotations

import os
import signal
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from .terminal import CommandError

_PACKAGE = Path(__file__).absolute().parents[1]
# Python executes a line of a .pth file only if it starts with `import`.
_PTH_LINE = 'import sys; exec("try: import compat_patches\\nexcept ModuleNotFoundError: pass")\n'


def run(command: list[str]) -> int:
    """This process becomes the command, so signals and the exit code need no forwarding."""
    if not command or not command[0]:
        raise CommandError("run needs a command, as in: compat-patches run -- python script.py")
    search_path = os.pathsep.join(filter(None, [str(_PACKAGE / "startup"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path}
    try:
        if sys.platform == "win32":  # where exec returns to the shell at once
            return subprocess.call(command, env=environment)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        shell_code = 127 if isinstance(error, FileNotFoundError) else 126
        raise CommandError(f"cannot run {command[0]}: {error.strerror}", shell_code) from None


def pth_file() -> Path:
    """Its name sorts last, because other .pth files put editable packages and plugins on the path."""
    user_site = Path(site.getusersitepackages())
    folder = user_site if _PACKAGE.parent == user_site else Path(sysconfig.get_path("purelib"))
    return folder / "zz_compat_patches.pth"


def enable() -> str:
    file = pth_file()
    if not _succeeds("import sys; sys.path.remove(''); import compat_patches"):
        raise CommandError(f"the package is not installed for {sys.executable}; install it with pip first", 1)
    try:
        if not file.exists() or file.read_text() != _PTH_LINE:
            file.write_text(_PTH_LINE)
    except OSError as error:
        raise CommandError(
            f"cannot write {file}: {error.strerror}. Nothing was changed; `compat-patches run` needs no write access", 1
        ) from None
    return f"Enabled: {sys.executable} now starts with the patches on, through {file}"


def disable() -> str:
    file = pth_file()
    try:
        if not file.exists():
            return f"The patches were not enabled for {sys.executable}"
        file.unlink()
    except OSError as error:
        raise CommandError(f"cannot remove {file}: {error.strerror}. Nothing was changed", 1) from None
    return f"Disabled: removed {file}"


def _succeeds(code: str) -> bool:
    """In a fresh interpreter that ignores PYTHONPATH."""
    return subprocess.run([sys.executable, "-E", "-c", code], capture_output=True).returncode == 0
