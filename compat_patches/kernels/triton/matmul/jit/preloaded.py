"""The loop for one row in a decoding step. A program keeps two steps' codes in its registers.

It asks for the first two before it waits for its input. So memory stays busy through the small kernels between two
products, and a narrow layer is there whole by the time that it can be multiplied. The loads and the arithmetic are in
formats/words/preloaded.py.
"""

import triton
import triton.language as tl

from ...language.hopper import pdl_launch_dependents, pdl_wait
from ...language.split_k import peek_counter


@triton.jit
def preloaded_sums(
    x: tl.tensor, scratch: tl.tensor, qweight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, tile: tl.tensor,
    first: tl.tensor, last: tl.tensor, splits: tl.tensor, N: tl.tensor, K: tl.tensor, META: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """The [BLOCK_N] sums over the steps from `first` to `last`, and what `peek_counter` saw."""
    end = tl.minimum(last * META.value.BLOCK_K, K)
    if META.value.USE_PDL:
        pdl_launch_dependents(0)  # they take the places of this launch's programs as those end
    even = META.value.load_weights(qweight, scales, zeros, tile, first, N, end, META)
    odd = META.value.load_weights(qweight, scales, zeros, tile, first + 1, N, end, META)
    if META.value.USE_PDL:
        pdl_wait()
    even_x, odd_x = META.value.load_inputs(x, first, end, META), META.value.load_inputs(x, first + 1, end, META)
    tl.debug_barrier()  # or ptxas would wait for the counter before it asks for those
    seen = peek_counter(scratch, splits)
    sums = tl.zeros((4, 1, 32 * META.value.NUM_WARPS), tl.float32)
    tl.assume(last > first)
    for step in tl.range(first, last, 2, num_stages=1):
        sums += META.value.multiply(even, even_x, scales, zeros, tile, META)
        if step + 2 < last:
            even_x = META.value.load_inputs(x, step + 2, end, META)
            even = META.value.load_weights(qweight, scales, zeros, tile, step + 2, N, end, META)
        if step + 1 < last:
            sums += META.value.multiply(odd, odd_x, scales, zeros, tile, META)
        if step + 3 < last:
            odd_x = META.value.load_inputs(x, step + 3, end, META)
            odd = META.value.load_weights(qweight, scales, zeros, tile, step + 3, N, end, META)
    QUADS: tl.constexpr = META.value.BLOCK_N // 4
    sums = tl.sum(tl.sum(tl.reshape(sums, (4, META.value.NUM_WARPS, QUADS, 32 // QUADS)), 3), 1)
    return tl.reshape(tl.trans(sums), (META.value.BLOCK_N,)), seen
