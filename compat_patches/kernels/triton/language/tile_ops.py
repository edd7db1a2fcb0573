"""Small operations on tiles that Triton's language lacks."""

import os

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


@triton.jit
def repeat_rows(tile: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    A: tl.constexpr = tile.shape[0]
    B: tl.constexpr = tile.shape[1]
    return tl.reshape(tl.broadcast_to(tile[:, None, :], (A, TIMES, B)), (A * TIMES, B))


@triton.jit
def repeat_columns(tile: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    A: tl.constexpr = tile.shape[0]
    B: tl.constexpr = tile.shape[1]
    return tl.reshape(tl.broadcast_to(tile[:, :, None], (A, B, TIMES)), (A, B * TIMES))


@triton.jit
def even_and_odd_columns(tile: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return even, odd


@triton.jit
def dot(weights: tl.tensor, inputs: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # its bf16 dot is silently wrong
        weights, inputs = weights.to(tl.float32), inputs.to(tl.float32)
    return tl.dot(weights, inputs, total)


@triton.jit
def load_few(pointers: tl.tensor, mask: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """Loads a small [a, b] tile of words, padded with repeats to one word a thread.

    Triton issues a smaller load again in each thread that needs a word, up to 16 times over.
    """
    A: tl.constexpr = pointers.shape[0]
    B: tl.constexpr = pointers.shape[1]
    TIMES: tl.constexpr = THREADS // (A * B) if THREADS > A * B else 1
    if TIMES > 1:
        pointers, mask = repeat_columns(pointers, TIMES), repeat_columns(mask, TIMES)
    words = tl.load(pointers, mask=mask, other=0)
    for _ in tl.static_range(5):
        if words.shape[1] > B:
            words, _odd = even_and_odd_columns(words)
    return words


@triton.jit
def prefetch_lines(pointers: tl.tensor) -> None:
    """Asks for the line at each pointer to be brought into L2."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def in_register(constant: tl.tensor) -> tl.tensor:
    """The same int32, which ptxas cannot see to be constant. Else it makes it anew for each use in a register."""
    if not INTERPRETED:  # no lane is both before and after this one
        constant = tl.inline_asm_elementwise(
            "{.reg .b32 a, b; mov.u32 a, %lanemask_lt; mov.u32 b, %lanemask_gt; lop3.b32 $0, a, b, $1, 0xea;}",
            "=r,r", [constant], tl.int32, True, 1,
        )
    return constant


@triton.jit
def below(index: tl.tensor, limit: tl.tensor, ALWAYS: tl.constexpr) -> tl.tensor:
    """A bounds mask that compiles to nothing where the tile divides the tensor."""
    if ALWAYS:
        mask = tl.full(index.shape, 1, tl.int1)
    else:
        mask = index < limit
    return mask


@triton.jit
def quotient(count: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """For a count that is not negative, which the compiler cannot know. By a power of two, it is then one shift."""
    return (count.to(tl.uint32) // (count * 0 + DIVISOR).to(tl.uint32)).to(tl.int32)


@triton.jit
def words_in(count: tl.tensor, ALIGN: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """How many int32 hold `count` values, written so that the compiler sees what divides it."""
    return count // ALIGN * (ALIGN * BITS // 32)


@triton.jit
def address_in_table(table: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """An entry is a tensor's distance from the table, in units of 16 bytes: so the compiler knows its alignment."""
    distance = tl.load(table.to(tl.pointer_type(tl.int64)) + entry)
    return table + distance * (128 // table.dtype.element_ty.primitive_bitwidth)


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a @ b in float32. Inputs of float32 keep all their digits."""
    if INTERPRETED:  # its bf16 dot is silently wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:
        result = tl.dot(a, b, input_precision="ieee")
    else:
        result = tl.dot(a, b)
    return result
