"""Spares Triton's interpreter some repeated work, which would be half of its time. It computes the same."""

import functools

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


def _for_scalar_types(lookup):
    """The lookup builds its whole table on every call."""
    cached = functools.cache(lookup)
    return lambda kind: lookup(kind.scalar) if kind.scalar.is_ptr() else cached(kind.scalar)
