"""Probes of what a library that is installed, and cannot be imported, does to models that never use it."""

from __future__ import annotations

import importlib
import sys
import tempfile
from pathlib import Path

from compat_patches.probing.run import note_stand_in

from .tiny import assert_logits, logits, tiny_model

_MODULES = {"autoawq": "awq", "auto_gptq": "auto_gptq", "gptqmodel": "gptqmodel"}


def broken_neighbours() -> None:
    note_stand_in("three libraries that cannot be imported")
    model = tiny_model()
    expected, folder = logits(model), Path(tempfile.mkdtemp())
    write_broken_libraries(folder, "raise ImportError('this library does not fit the others')")
    sys.path.insert(0, str(folder))
    peft = importlib.import_module("peft")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    assert_logits(logits(adapted), expected, "the model with a new adapter")


def write_broken_libraries(folder: Path, source: str) -> None:
    for package, module in _MODULES.items():
        for name, text in (
            (f"{module}/__init__.py", source),
            (f"{package}-99.dist-info/METADATA", f"Name: {package}\nVersion: 99\n"),
        ):
            (folder / name).parent.mkdir()
            (folder / name).write_text(text)
