"""Gluon, for the files that hold functions in both languages and must import on any release of Triton."""

import contextlib
from typing import Any

from ...device import GLUON_RELEASES, triton_release

gl: Any = None
# Of each eight inputs, the tensor cores give a thread one pair (see half2.py). So a pipelined kernel holds its codes as
# [eights of inputs, 64 places, 4 pairs], and what belongs to a column as [1, 64 places, 1].
PAIRS: Any = None
PLACES: Any = None

if triton_release() in GLUON_RELEASES:
    with contextlib.suppress(ImportError, AttributeError, TypeError):  # the pipelined kernels will report it
        from triton.experimental import gluon
        from triton.experimental.gluon import language

        PAIRS = language.constexpr(language.BlockedLayout([1, 2, 1], [1, 8, 4], [1, 4, 1], [2, 1, 0]))
        PLACES = language.constexpr(language.SliceLayout(0, language.SliceLayout(2, PAIRS.value)))
        gl = language


def gluon_jit(function: Any) -> Any:
    """Without Gluon, nothing calls the function."""
    return function if gl is None else gluon.jit(function)
