"""Spares Triton's interpreter some repeated work, which would be most of its time, and mends one of its faults."""

import dataclasses
import functools
from types import SimpleNamespace

from triton import language
from triton.runtime import interpreter


def speed_up():
    _rebind_once()
    interpreter._get_np_dtype = _for_scalar_types(interpreter._get_np_dtype)
    options = interpreter.interpreter_builder.options
    if getattr(options, "sanitize_overflow", False) and not options.debug:
        # It repeats each integer operation in 64 bits, for an assertion that only a debug build makes.
        interpreter.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)


def use_boolean_masks():
    """A comparison of scalars keeps their type, so a mask made from one holds integers. Triton 3.9 refuses that."""
    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def boolean(mask):
        return interpreter.TensorHandle(mask.data.astype(bool, copy=False), language.int1)

    builder.create_masked_load = lambda self, ptrs, mask, *rest: load(self, ptrs, boolean(mask), *rest)
    builder.create_masked_store = lambda self, ptrs, value, mask, *rest: store(self, ptrs, value, boolean(mask), *rest)


def _rebind_once():
    """It rebinds `triton.language` at each call within a kernel. This process compiles nothing, so that can stay."""
    rebind, done, kept = interpreter._patch_lang, set(), SimpleNamespace(restore=lambda: None)

    def rebind_once(function):
        if function.__module__ not in done:
            rebind(function)
            done.add(function.__module__)
        return kept

    interpreter._patch_lang = rebind_once


def _for_scalar_types(lookup):
    """The lookup builds its whole table on every call."""
    cached = functools.cache(lookup)
    return lambda kind: lookup(kind.scalar) if kind.scalar.is_ptr() else cached(kind.scalar)
