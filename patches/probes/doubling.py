"""Somebody else's Triton kernel."""

import triton
import triton.language as tl


# Triton 2.1 cannot read a return annotation.
@triton.jit  # type: ignore[untyped-decorator]
def plain(source: tl.tensor, target: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.arange(0, BLOCK)
    tl.store(target + index, 2 * tl.load(source + index, mask=index < count), mask=index < count)
