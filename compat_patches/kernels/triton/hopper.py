"""Instructions that Hopper introduced and Triton's language does not offer in every release."""

import triton
import triton.language as tl

from ..cards import triton_release


@triton.jit
def await_previous_kernel() -> None:
    """An overlapped launch begins while the previous kernel ends. It may touch no memory before this."""
    tl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], tl.int32, False, 1)


@triton.jit
def admit_next_kernel(steps_to_go: tl.tensor) -> None:
    """Lets an overlapped launch that follows begin, once `steps_to_go` is no longer positive."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; setp.le.s32 p, $1, 0; @p griddepcontrol.launch_dependents;}",
        "=r,r", [steps_to_go], tl.int32, False, 1,
    )


@triton.jit
def prefetch(address: tl.tensor, size: tl.tensor) -> None:
    """One thread asks for `size` bytes to be brought into L2. This is safe ahead of the wait."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2;}",
        "=r,l,r", [address, size], tl.int32, False, 1,
    )


@triton.jit
def await_products() -> tl.tensor:
    """Waits for the asynchronous products in flight. What must come later takes the result as an operand.

    Triton 3.6 lets a step's products run on into the next step, which overwrites the registers
    that they still read. The results are silently wrong for some tiles and by luck right for others.
    """
    return tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def promise_nothing(fact: tl.tensor) -> None:
    pass


# From Triton 3.7, ptxas makes each product wait for the one before, unless it knows that their loop is not skipped.
promise = tl.assume if (triton_release() or ()) >= (3, 7) else promise_nothing
