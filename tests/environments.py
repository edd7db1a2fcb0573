"""The package as a user has it: built into a wheel, and installed far from the checkout."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import packaging
import pytest
import wrapt

from tests.processes import ROOT, run_python

SOURCES = ("compat_patches", "patches", "version_matrix")


def copy_project(folder):
    """A build writes beside its sources, and reuses what an earlier one left there."""
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def build(kind, source):
    """`kind` is "wheel" or "sdist"."""
    pytest.importorskip("setuptools", minversion="77")
    code = f"import os, setuptools.build_meta as backend; os.chdir({str(source)!r}); backend.build_{kind}('dist')"
    run_python("-I", "-c", code)
    (archive,) = (source / "dist").iterdir()
    return archive


class Environment:
    """A virtual environment that has our two requirements, and no torch."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        (self.site_packages,) = folder.glob("lib/*/site-packages")
        for requirement in (packaging, wrapt):
            shutil.copytree(Path(requirement.__file__).parent, self.site_packages / requirement.__name__)

    def pip(self, *arguments):
        pytest.importorskip("pip", minversion="22.3")
        self.run(sys.executable, "-m", "pip", "--isolated", "--python", self.folder, *arguments)

    def install(self, wheel):
        self.pip("install", "--no-index", "--no-deps", "--no-compile", wheel)

    def start(self, *command, **variables):
        inherited = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TMPDIR") if name in os.environ}
        path = f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        return subprocess.Popen(
            list(map(str, command)),
            env={**inherited, "PATH": path, **variables},
            cwd=self.folder,
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )

    def run(self, *command, stdin="", exit_code=0, **variables):
        with self.start(*command, **variables) as process:
            stdout, stderr = process.communicate(stdin, timeout=300)
        assert process.returncode == exit_code, stdout + stderr
        return subprocess.CompletedProcess(command, exit_code, stdout, stderr)
