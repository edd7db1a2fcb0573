"""How heads enter and leave the attention kernel. options.py says the same in plain torch."""

import triton
import triton.language as tl


@triton.jit
def load_heads(
    heads: tl.tensor, live: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, D: tl.constexpr,
    BLOCK_D: tl.constexpr, NORM: tl.constexpr, NORM_EPS: tl.constexpr, NORM_OFFSET: tl.constexpr, ROTARY: tl.constexpr,
    TABLES: tl.constexpr, READS_PAIRS: tl.constexpr, WRITES_PAIRS: tl.constexpr,
) -> tl.tensor:
    """Heads from [n, 1] pointers, after their norm and after rotating their first ROTARY elements."""
    d = tl.arange(0, BLOCK_D)[None, :]
    own = d
    if ROTARY > 0:
        turns = d < ROTARY
        if WRITES_PAIRS:
            pair, member = d // 2, d % 2
        else:
            pair, member = d % (ROTARY // 2), d // (ROTARY // 2)
        if READS_PAIRS:
            partner = 2 * pair + 1 - member
        else:
            partner = (d + ROTARY // 2) % ROTARY
        if READS_PAIRS != WRITES_PAIRS:
            tl.static_assert(READS_PAIRS)
            own = tl.where(turns, 2 * pair + member, d)
    x = tl.load(heads + own, mask=live & (d < D), other=0.0).to(tl.float32)
    if NORM != "":
        factor = tl.rsqrt(tl.sum(x * x, 1) / D + NORM_EPS)[:, None]
        x *= factor
    if NORM == "weighted":
        x *= tl.load(weight + own, mask=d < D, other=0.0).to(tl.float32) + NORM_OFFSET
    if ROTARY > 0:
        y = tl.load(heads + partner, mask=live & turns, other=0.0).to(tl.float32)
        if NORM == "weighted":
            y *= factor * (tl.load(weight + partner, mask=turns, other=0.0).to(tl.float32) + NORM_OFFSET)
        if TABLES == "elements":
            column = d
        elif TABLES == "complex":
            column, sin = 2 * pair, sin + 1
        else:
            column = pair
        x *= tl.load(cos + column, mask=turns, other=1.0).to(tl.float32)
        x += tl.where(member == 0, -y, y) * tl.load(sin + column, mask=turns, other=0.0).to(tl.float32)
    return x.to(heads.dtype.element_ty)


@triton.jit
def store_heads(result: tl.tensor, out: tl.tensor, heads: tl.tensor, D: tl.constexpr) -> None:
    head, d = tl.arange(0, result.shape[0])[:, None], tl.arange(0, result.shape[1])[None, :]
    tl.store(out + head * D + d, result, mask=(head < heads) & (d < D))
