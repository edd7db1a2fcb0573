"""Imports an upstream library for a test, or skips where this stack cannot import it even without the patches."""

import functools
import importlib

import pytest


def upstream(name):
    problem = _problem_with(name.partition(".")[0])
    if problem:
        pytest.skip(problem)
    return importlib.import_module(name)


@functools.cache
def _problem_with(package):
    try:
        importlib.import_module(package)
    except ImportError as error:
        return f"{package} cannot be imported on this stack: {error}"
    return None
