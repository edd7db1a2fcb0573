"""The two operations on a packed weight, by Triton where it can serve and by the plain-torch twin elsewhere.

Checking a layer's tensors takes longer than launching its kernel, so the outcome is remembered for
as long as those very tensors live and stay where they are. No tensor is kept alive by that.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from . import twin
from .cards import Card, card_of
from .layouts import Layout, check_bias, check_input, check_weights, is_act_order, is_readable, readable

if TYPE_CHECKING:
    from .plan import Plan

_KERNEL_TYPES = (torch.float16, torch.bfloat16, torch.float32)


class _Checked(NamedTuple):
    plan: Plan | None  # None where the twin serves
    act_order: bool
    in_place: bool  # whether the kernels can read the tensors as they are
    state: tuple[int, ...]
    watchers: list[Any]


_checked: dict[tuple[Any, ...], _Checked] = {}
_triton_allowed = True
generation = 0  # grows whenever something that was remembered about a live tensor may have become wrong


def allow_triton(allowed: bool) -> None:
    global _triton_allowed, generation
    _triton_allowed = allowed
    generation += 1
    _checked.clear()


def forget(g_idx: Tensor | None) -> None:
    """Call when a layer is reloaded in place. In inference mode, no version counter reveals a change of g_idx."""
    global generation
    generation += 1
    for key in [key for key in _checked.copy() if g_idx is not None and key[3] == id(g_idx)]:
        _checked.pop(key, None)


def matmul(
    x: Tensor,
    layout: Layout,
    qweight: Tensor,
    scales: Tensor,
    zeros: Tensor,
    g_idx: Tensor | None,
    bias: Tensor | None,
    keep_scratch: bool = True,
) -> Tensor:
    """x @ weight + bias in the dtype of x, summed in fp32 in a fixed order."""
    checked = _check(layout, qweight, scales, zeros, g_idx, bias, x.dtype)
    if checked.plan is not None:
        out = checked.plan.matmul(x, _operands(checked, qweight, scales, zeros, g_idx, bias), keep_scratch)
        if out is not None:
            return out

    check_input(layout, x, qweight)
    # Many CPUs lack half-precision arithmetic, and torch emulates it slowly.
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cpu and checked.plan is None else x.dtype
    out = x.new_empty((*x.shape[:-1], layout.out_features), dtype=dtype)
    if out.numel():
        dense = _dequantize(checked, layout, qweight, scales, zeros, g_idx, bias, dtype)
        rows, flat = x.reshape(-1, layout.in_features).to(dtype), out.view(-1, layout.out_features)
        if bias is None:  # `out=` keeps autocast from changing the dtype
            torch.mm(rows.detach(), dense, out=flat)
        else:
            torch.addmm(bias.detach().to(dtype), rows.detach(), dense, out=flat)
    return out.to(x.dtype)


def prepared_matmul(
    x: Tensor, layout: Layout, qweight: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None, bias: Tensor | None
) -> Callable[[Tensor], Tensor | None] | None:
    """See `Plan.prepared`. The caller must drop the result when a tensor dies or moves, or `generation` grows."""
    checked = _check(layout, qweight, scales, zeros, g_idx, bias, x.dtype)
    if checked.plan is None or not checked.in_place:
        return None
    return checked.plan.prepared(x, _operands(checked, qweight, scales, zeros, g_idx, bias))


def dequantize(
    layout: Layout, qweight: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The dense [K, N] weight."""
    checked = _check(layout, qweight, scales, zeros, g_idx, None, dtype)
    return _dequantize(checked, layout, qweight, scales, zeros, g_idx, None, dtype)


def _dequantize(
    checked: _Checked,
    layout: Layout,
    qweight: Tensor,
    scales: Tensor,
    zeros: Tensor,
    g_idx: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    if checked.plan is None:
        return twin.dequantize(layout, qweight, scales.detach(), zeros, g_idx if checked.act_order else None, dtype)
    return checked.plan.dequantize(_operands(checked, qweight, scales, zeros, g_idx, bias))


def _operands(
    checked: _Checked, qweight: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, ...]:
    """A kernel gets the scales in place of a tensor that it will not read."""
    index = g_idx if checked.act_order and g_idx is not None else scales
    operands = (qweight, scales, zeros, index, scales if bias is None else bias)
    if checked.in_place:
        return operands
    return tuple(map(readable, operands))


def _check(
    layout: Layout,
    qweight: Tensor,
    scales: Tensor,
    zeros: Tensor,
    g_idx: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> _Checked:
    key = (id(qweight), id(scales), id(zeros), id(g_idx), id(bias), layout, dtype)
    state = (
        qweight.data_ptr(),
        scales.data_ptr(),
        zeros.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if g_idx is None else g_idx.data_ptr(),
        0 if g_idx is None or g_idx.is_inference() else g_idx._version,
    )
    checked = _checked.get(key)
    if checked is not None and checked.state == state:
        return checked

    check_weights(layout, qweight, scales, zeros, g_idx)
    check_bias(layout, bias, qweight)
    # Reading g_idx would break a graph capture. The general kernel is right for any g_idx.
    unread = g_idx is not None and (g_idx.is_meta or (g_idx.is_cuda and torch.cuda.is_current_stream_capturing()))
    act_order = g_idx is not None and (unread or is_act_order(layout, g_idx))
    tensors = [t for t in (qweight, scales, zeros, g_idx, bias) if t is not None]
    checked = _Checked(None, act_order, all(map(is_readable, tensors)), state, [])
    card = serving_card(layout, scales, dtype)
    if card is not None:
        from .plan import plan_for

        types = tuple(t.dtype for t in _operands(checked._replace(in_place=True), qweight, scales, zeros, g_idx, bias))
        plan = plan_for(layout, act_order, bias is not None, dtype, types, qweight.device, card)
        checked = checked._replace(plan=plan)
    if not unread:
        evict = _checked.pop  # bound now: the global may be gone when a tensor dies at exit
        checked.watchers.extend(weakref.ref(t, lambda _: evict(key, None)) for t in tensors)
        _checked[key] = checked
    return checked


def serving_card(layout: Layout, scales: Tensor, dtype: torch.dtype) -> Card | None:
    """The card whose Triton kernels serve this weight for inputs of this dtype, or None for the twin."""
    card = card_of(scales.device) if _triton_allowed else None
    return card if isinstance(card, Card) and _kernels_fit(layout, card, dtype, scales) else None


def _kernels_fit(layout: Layout, card: Card, dtype: torch.dtype, scales: Tensor) -> bool:
    return (
        dtype in _KERNEL_TYPES
        and scales.dtype in _KERNEL_TYPES
        and (card.capability >= (8, 0) or torch.bfloat16 not in (dtype, scales.dtype))
        and (layout.format != "hqq" or layout.in_features % 4 == 0)  # its bytes are read four at a time
    )
