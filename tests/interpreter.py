"""Spares Triton's interpreter some repeated work, which would be half of its time, and mends one of its faults."""

import functools

from triton import language
from triton.runtime import interpreter


def speed_up():
    """It rebinds `triton.language` at each call of a function within a kernel. Once in each launch is enough."""
    rebind, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def rebind_once(function):
        if function.__module__ not in done:
            done.add(function.__module__)
            return rebind(function)
        return None

    interpreter._patch_lang = rebind_once
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: done.clear() or launch(*args, **kwargs)
    interpreter._get_np_dtype = _for_scalar_types(interpreter._get_np_dtype)


def use_boolean_masks():
    """A comparison of scalars keeps their type, so a mask made from one holds integers. Triton 3.9 refuses that."""
    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def boolean(mask):
        return interpreter.TensorHandle(mask.data.astype(bool, copy=False), language.int1)

    builder.create_masked_load = lambda self, ptrs, mask, *rest: load(self, ptrs, boolean(mask), *rest)
    builder.create_masked_store = lambda self, ptrs, value, mask, *rest: store(self, ptrs, value, boolean(mask), *rest)


def _for_scalar_types(lookup):
    """The lookup builds its whole table on every call."""
    cached = functools.cache(lookup)
    return lambda kind: lookup(kind.scalar) if kind.scalar.is_ptr() else cached(kind.scalar)
