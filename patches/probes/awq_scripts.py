from __future__ import annotations

import importlib


def moved_names() -> None:
    importlib.import_module("awq")
