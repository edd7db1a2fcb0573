"""Instructions that Hopper introduced and Triton's language does not offer in every release."""

import triton
import triton.language as tl

from ...device import triton_release


@triton.jit
def pdl_wait() -> None:
    """Waits until the previous kernel has ended.

    A programmatic dependent launch (PDL) begins earlier. Until this wait it may read only what no kernel writes.
    """
    tl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_launch_dependents(steps_to_go: tl.tensor) -> None:
    """Lets the next kernel begin, if that is a dependent launch, once `steps_to_go` is no longer positive."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; setp.le.s32 p, $1, 0; @p griddepcontrol.launch_dependents;}",
        "=r,r", [steps_to_go], tl.int32, False, 1,
    )


@triton.jit
def pdl_hand_over(USE_PDL: tl.constexpr, early: tl.tensor) -> None:
    """Opens a short kernel: waits for its inputs, then lets the next kernel fetch its weights while this one runs.

    If `early`, the next may begin even before that wait. `Device.hands_over_early` says when that pays.
    """
    if USE_PDL:
        pdl_launch_dependents(1 - early)
        pdl_wait()
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(address: tl.tensor, size: tl.tensor) -> None:
    """One thread asks for `size` bytes to be brought into L2. This is safe ahead of `pdl_wait`."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2;}",
        "=r,l,r", [address, size], tl.int32, False, 1,
    )


@triton.jit
def wgmma_wait() -> tl.tensor:
    """Waits for the asynchronous products in flight. What must come later takes the result as an operand.

    Triton 3.6 lets a step's products run on into the next step, which overwrites the registers
    that they still read. The results are silently wrong for some tiles and by luck right for others.
    """
    return tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def exit_warps() -> None:
    """Ends a group of warps with a job of its own, once its copies have arrived.

    Triton would have them wait for another job. ptxas then allows them too few registers to let two products overlap.
    """
    tl.inline_asm_elementwise("cp.async.wait_all; exit;", "=r", [], tl.int32, False, 1)


@triton.jit
def assume_nothing(fact: tl.tensor) -> None:
    pass


# From Triton 3.7, ptxas makes each product wait for the one before, unless it knows that their loop is not skipped.
assume = tl.assume if (triton_release() or ()) >= (3, 7) else assume_nothing
