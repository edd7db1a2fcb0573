"""META: all the compile-time constants of a matmul kernel, and the functions that its format supplies, in one argument.

A kernel reads `META.value.BLOCK_N`. Older releases of Triton need that `.value` to see through a constexpr.
"""

from __future__ import annotations

import hashlib
from typing import Any

import triton.language as tl

from ..language.tile_ops import INTERPRETED


class Meta(str):
    """It is a string that spells out its fields, since Triton compares, hashes and logs its constants as text."""

    fields: dict[str, Any]

    def __new__(cls, **fields: Any) -> Meta:
        functions = {name: each for name, each in fields.items() if hasattr(each, "fn")}
        constants = {name: each for name, each in fields.items() if name not in functions}
        # Triton's cache goes by the source of all that a kernel calls by name, and would miss an edit of these.
        sources = [
            getattr(each, "cache_key", None) or f"{each.fn.__module__} {each.fn.__name__}"
            for each in functions.values()
        ]
        words = [f"{name}={each}" for name, each in constants.items()]
        meta = super().__new__(cls, " ".join([*words, f"functions={_digest(str([*functions, *sources]))}"]))
        wrapped = constants if INTERPRETED else {name: tl.constexpr(each) for name, each in constants.items()}
        vars(meta).update(functions, **wrapped, fields=fields)
        return meta

    @property
    def value(self) -> Meta:
        """For the interpreter, which does not wrap a constant."""
        return self

    def __repr__(self) -> str:
        """This goes into the name of each compiled function."""
        return f"meta_{_digest(self)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
