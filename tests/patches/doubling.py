"""Somebody else's Triton kernel, in each form that can be launched."""

import triton
import triton.language as tl

from compat_patches.patches.probes.doubling import plain


def autotuned():
    """A new one each time, so that it has yet to run its benchmark."""
    return triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], key=["count"])(plain)


def double(form, x):
    out = x.new_empty(x.shape)
    if form == "plain":
        plain[(1,)](x, out, len(x), 32)
    elif form == "keywords":
        plain[(1,)](count=len(x), source=x, target=out, BLOCK=32)
    elif form == "reinterpreted":
        plain[(1,)](triton.reinterpret(x, tl.float32), triton.reinterpret(out, tl.float32), len(x), 32)
    elif form == "heuristic":
        triton.heuristics({"BLOCK": lambda arguments: 32})(plain)[(1,)](x, out, len(x))
    else:
        autotuned()[lambda settings: (1,)](x, out, len(x))
    return out
