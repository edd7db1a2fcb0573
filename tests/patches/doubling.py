"""Somebody else's Triton kernel, in each form that can be launched."""

import triton
import triton.language as tl


@triton.jit
def plain(source, target, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(target + index, 2 * tl.load(source + index, mask=index < count), mask=index < count)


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
