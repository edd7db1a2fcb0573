"""Imports an upstream library for a test."""

import importlib
import importlib.util

import pytest


def upstream(name):
    """Skips only if the library is not installed. One that is there and does not import is a failure."""
    package = name.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    return importlib.import_module(name)
