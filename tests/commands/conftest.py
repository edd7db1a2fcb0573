import io
import sys
from subprocess import CompletedProcess

import pytest

from compat_patches.cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `compat-patches` in this process."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return CompletedProcess(arguments, main(arguments), *capsys.readouterr())

    return run
