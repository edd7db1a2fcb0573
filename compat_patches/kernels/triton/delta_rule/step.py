"""All of a gated delta layer between its projections, for one token of each sequence. A program takes one value head.

    q, k, v = silu(convolution of the last TAPS tokens' q, k, v)
    o       = the delta rule, with beta = sigmoid(b) and g = -exp(a_log) * softplus(a + dt_bias)
    out     = o / sqrt(mean(o ** 2) + EPS) * norm_weight * silu(z)

Both states change in place. A GROUP of value heads shares q and k, and the last to have read their window moves it on.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from ..language.hopper import pdl_hand_over, prefetch
from ..language.split_k import is_last_to_arrive, peek_counter
from ..runtime.compiled import CompiledKernel
from ..runtime.launcher import device_for, kernel_variant
from ..runtime.memory import readable
from ..runtime.options import half_dtypes, launch_options, power_of_two
from ..runtime.registry import register
from ..runtime.trial import Trial
from . import reference

LARGEST_STATE = 128 * 256  # of one head, which a program holds in its registers
_L2_EPS = tl.constexpr(reference.L2_EPS)


@triton.jit
def convolve(
    new: tl.tensor, window: tl.tensor, taps: tl.tensor, channel: tl.tensor, live: tl.tensor, TAPS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """The channels' outputs, and their window with the new token in it.

    The window is loaded twice. Outputs summed from the tile would force its layout on the state.
    """
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = tl.load(window + channel * TAPS + tap + 1 if tap < TAPS - 1 else new, mask=live, other=0.0)
        total += inputs.to(tl.float32) * tl.load(taps + channel * TAPS + tap, mask=live, other=0.0).to(tl.float32)
    age = TAPS - 1 - tl.arange(0, BLOCK_TAPS)[None, :]
    sources = tl.where(age > 0, window + channel[:, None] * TAPS + TAPS - age, new[:, None])
    return total * tl.sigmoid(total), tl.load(sources, mask=live[:, None] & (age >= 0), other=0.0)


@triton.jit
def store_window(window: tl.tensor, moved: tl.tensor, channel: tl.tensor, live: tl.tensor, TAPS: tl.constexpr) -> None:
    tap = tl.arange(0, moved.shape[1])[None, :]
    tl.store(window + channel[:, None] * TAPS + tap, moved, mask=live[:, None] & (tap < TAPS))


@triton.jit(do_not_specialize=["early"])
def delta_step_kernel(
    projected: tl.tensor, x: tl.tensor, b_weight: tl.tensor, a_weight: tl.tensor, taps: tl.tensor, a_log: tl.tensor,
    dt_bias: tl.tensor, norm_weight: tl.tensor, window: tl.tensor, state: tl.tensor, count: tl.tensor, out: tl.tensor,
    scratch: tl.tensor, early: tl.tensor, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr,
    DV: tl.constexpr, TAPS: tl.constexpr, BY_GROUP: tl.constexpr, HIDDEN: tl.constexpr, COUNTS: tl.constexpr,
    EPS: tl.constexpr, BLOCK_DK: tl.constexpr, BLOCK_DV: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK_X: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """With a HIDDEN size, b and a are computed here from x and their dense weights. Without, x holds them."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    KEYS: tl.constexpr = KEY_HEADS * DK
    sequence, key_head, member = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS, tl.program_id(2)
    sequence, head = sequence.to(tl.int64), key_head * GROUP + member
    q_channel, k_channel, v_channel = key_head * DK, KEYS + key_head * DK, 2 * KEYS + head * DV
    if BY_GROUP:
        q_at, b_at = key_head * (2 * DK + 2 * GROUP * DV), key_head * 2 * GROUP + member
        k_at, v_at = q_at + DK, q_at + 2 * DK + member * DV
        z_at, a_at, a_row = v_at + GROUP * DV, b_at + GROUP, b_at + GROUP
    else:
        q_at, k_at, v_at, z_at = q_channel, k_channel, v_channel, v_channel + HEADS * DV
        b_at, a_at, a_row = head, HEADS + head, head
    projected += sequence * (2 * KEYS + 2 * HEADS * DV)
    window += sequence * (2 * KEYS + HEADS * DV) * TAPS
    state += (sequence * HEADS + head) * DK * DV

    dk, dv, column = tl.arange(0, BLOCK_DK), tl.arange(0, BLOCK_DV), tl.arange(0, BLOCK_X)
    if USE_PDL:
        prefetch(state.to(tl.int64), head * 0 + DK * DV * (state.dtype.element_ty.primitive_bitwidth // 8))
    rate, bias = tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    gain = tl.load(norm_weight + dv, mask=dv < DV, other=0.0).to(tl.float32)
    if HIDDEN > 0:
        b_weights = tl.load(b_weight + b_at * HIDDEN + column, mask=column < HIDDEN, other=0.0)
        a_weights = tl.load(a_weight + a_row * HIDDEN + column, mask=column < HIDDEN, other=0.0)
    pdl_hand_over(USE_PDL, early)

    members = head * 0 + GROUP
    seen = peek_counter(scratch, members + 1)  # also for a group of one, which counts itself in too
    places, live = state + dk[:, None] * DV + dv[None, :], (dk < DK)[:, None] & (dv < DV)[None, :]
    memory = tl.load(places, mask=live, other=0.0).to(tl.float32)
    z = tl.load(projected + z_at + dv, mask=dv < DV, other=0.0).to(tl.float32)
    if HIDDEN > 0:
        inputs = tl.load(x + sequence * HIDDEN + column, mask=column < HIDDEN, other=0.0).to(tl.float32)
    else:
        x += sequence * 2 * HEADS
        b, a = tl.load(x + b_at).to(tl.float32), tl.load(x + a_at).to(tl.float32)
    # q and k in turn. Triton would have each warp repeat a load that has fewer elements than there are threads.
    element, is_k = tl.arange(0, 2 * BLOCK_DK) // 2, tl.arange(0, 2 * BLOCK_DK) % 2
    qk_channel, new = q_channel + is_k * KEYS + element, projected + tl.where(is_k == 1, k_at, q_at) + element
    qk, qk_window = convolve(new, window, taps, qk_channel, element < DK, TAPS, BLOCK_TAPS)
    v, v_window = convolve(projected + v_at + dv, window, taps, v_channel + dv, dv < DV, TAPS, BLOCK_TAPS)
    q, k = tl.split(tl.reshape(qk, (BLOCK_DK, 2)))
    if HIDDEN > 0:
        b, a = tl.sum(inputs * b_weights.to(tl.float32)), tl.sum(inputs * a_weights.to(tl.float32))
    is_last = is_last_to_arrive(scratch.to(tl.pointer_type(tl.int64)) + tl.program_id(0), seen, members)

    a += bias
    small = tl.exp(-tl.abs(a))  # log(1 + small) would lose its digits, and `rate` may be large
    softplus = tl.maximum(a, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    memory *= tl.exp(-rate * softplus)
    k = (k * tl.rsqrt(tl.sum(k * k) + _L2_EPS))[:, None]
    q = (q * tl.rsqrt((tl.sum(q * q) + _L2_EPS) * DK))[:, None]
    memory += k * (tl.sigmoid(b) * (v - tl.sum(k * memory, 0)))[None, :]
    tl.store(places, memory, mask=live)
    o = tl.sum(q * memory, 0)
    o *= tl.rsqrt(tl.sum(o * o) / DV + EPS) * gain * z * tl.sigmoid(z)
    tl.store(out + (sequence * HEADS + head) * DV + dv, o, mask=dv < DV)

    store_window(window, v_window, v_channel + dv, dv < DV, TAPS)
    if is_last:
        store_window(window, qk_window, qk_channel, element < DK, TAPS)
        tl.store(scratch.to(tl.pointer_type(tl.int64)) + tl.program_id(0), 0)
        if COUNTS:
            if tl.program_id(0) == 0:  # Triton 3.1's interpreter ignores an atomic's mask
                tl.atomic_add(count, 1)


class Heads(NamedTuple):
    """The projections give q, k, v and z, and then b and a. With `by_group`, each of the two is sorted by key head."""

    keys: int
    values: int
    key_width: int
    value_width: int
    by_group: bool

    @property
    def channels(self) -> int:
        return 2 * self.keys * self.key_width + self.values * self.value_width

    @property
    def columns(self) -> int:
        return self.channels + self.values * (self.value_width + 2)

    def split(self, projected: Tensor, gates: Tensor) -> list[Tensor]:
        """The first as q, k, v and z, and the second as b and a. All are [rows, columns]."""
        keys, values = self.keys * self.key_width, self.values * self.value_width
        n, sizes = self.keys if self.by_group else 1, ((keys, keys, values, values), (self.values, self.values))
        halves = (half.reshape(len(half), n, -1) for half in (projected, gates))
        return [part.flatten(1) for half, own in zip(halves, sizes) for part in half.split([s // n for s in own], 2)]


class States(NamedTuple):
    window: Tensor  # [sequences, channels, taps], the convolution's last inputs
    memory: Tensor  # [sequences, value heads, key width, value width]
    tokens: Optional[Tensor] = None  # how many there have been, as an int64 scalar


class DeltaLayer(NamedTuple):
    heads: Heads
    taps: Tensor  # [channels, taps]
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    eps: float

    def step(self, projected: Tensor, x: Tensor, weights: Sequence[Tensor], states: States) -> Tensor:
        """`projected` holds q, k, v and z. x holds b and a, or is the input of their one or two dense `weights`."""
        heads, device, sequences = self.heads, device_for(projected.device), len(projected)
        out = projected.new_empty(sequences, heads.values * heads.value_width)
        count = projected.new_empty(1, dtype=torch.int64) if states.tokens is None else states.tokens
        inputs = map(readable, (projected, x, *([weights[0], weights[-1]] if weights else [x, x]), *self[1:5]))
        tensors = (*inputs, states.window, states.memory, count, out, device.scratch(out, _scratch(sequences, heads)))
        hidden = x.shape[-1] if weights else 0
        constants = _constexprs(heads, self.taps.shape[1], hidden, states.tokens is not None, self.eps, device.gpu)
        kernel = kernel_variant(delta_step_kernel, tensors, constants)
        device.launch(kernel, _grid(sequences, heads), tensors, (device.hands_over_early,))
        return out

    def reference(self, projected: Tensor, window: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output and the two new states, in plain torch."""
        heads, functional = self.heads, torch.nn.functional
        *qkv, z, b, a = heads.split(*projected.tensor_split([-2 * heads.values], 1))
        window = torch.cat([window[..., 1:], torch.cat(qkv, 1)[..., None]], -1)
        mixed = reference.convolved(window.transpose(1, 2), self.taps)[:, -1:].split([each.shape[1] for each in qkv], 2)
        q, k, v = (each.reshape(len(z), 1, n, -1) for each, n in zip(mixed, (heads.keys, heads.keys, heads.values)))
        g = -self.a_log.exp() * functional.softplus(a + self.dt_bias)
        o, memory = reference.delta_rule(q, k, v, g[:, None], b.sigmoid()[:, None], memory)
        o = o * (o.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.norm_weight
        return o.flatten(1) * functional.silu(z), window, memory


def _grid(sequences: int, heads: Heads) -> tuple[int, int, int]:
    return sequences * heads.keys, 1, heads.values // heads.keys


def _scratch(sequences: int, heads: Heads) -> int:
    return ceil_div(sequences * heads.keys, 16) * 32


def _constexprs(heads: Heads, taps: int, hidden: int, counts: bool, eps: float, gpu: GpuInfo) -> dict[str, Any]:
    block_dk, block_dv = power_of_two(heads.key_width), power_of_two(heads.value_width)
    return {
        "KEY_HEADS": heads.keys, "GROUP": heads.values // heads.keys, "DK": heads.key_width, "DV": heads.value_width,
        "TAPS": taps, "BY_GROUP": heads.by_group, "HIDDEN": hidden, "COUNTS": counts, "EPS": eps, "BLOCK_DK": block_dk,
        "BLOCK_DV": block_dv, "BLOCK_TAPS": power_of_two(taps), "BLOCK_X": power_of_two(max(hidden, 1)),
        **launch_options(max(block_dk * block_dv // 2048, 1), gpu.has_pdl),
    }


def _examples(gpu: GpuInfo) -> Iterator[CompiledKernel]:
    for dtype, by_group, hidden in zip(reversed(half_dtypes(gpu)), (False, True), (4096, 0)):
        dtypes = [dtype] * 9 + [torch.float32, torch.int64, dtype, torch.float32]
        constants = _constexprs(Heads(4, 4 if by_group else 8, 128, 128, by_group), 4, hidden, not by_group, 1e-6, gpu)
        yield CompiledKernel(delta_step_kernel, dtypes, constants)


@register(delta_step_kernel, _examples)
def _check(trial: Trial) -> None:
    c, dtypes, sequences = trial.constexprs, trial.dtypes, 2
    heads, hidden = Heads(c["KEY_HEADS"], c["KEY_HEADS"] * c["GROUP"], c["DK"], c["DV"], c["BY_GROUP"]), c["HIDDEN"]
    shapes = [
        (sequences, heads.columns), (sequences, max(hidden, 1)), *[(2 * heads.values, max(hidden, 1))] * 2,
        (heads.channels, c["TAPS"]), (heads.values,), (heads.values,), (c["DV"],),
        (sequences, heads.channels, c["TAPS"]), (sequences, heads.values, c["DK"], c["DV"]),
    ]
    projected, x, weight, _, *own, window, memory = (trial.normal(*n, dtype=dtype) for n, dtype in zip(shapes, dtypes))
    x, exact = x * max(hidden, 1) ** -0.5, projected.double()
    projected, gates = projected[:, : -len(weight)], projected[:, -len(weight) :]
    if hidden:
        exact[:, -len(weight) :] = x.double() @ weight.double().T
    states = [trial.put(each.clone()) for each in (window, memory, torch.tensor([5]))]
    out = trial.output(sequences, heads.values * c["DV"], dtype=dtypes[11])
    scratch = trial.output(_scratch(sequences, heads), dtype=torch.float32)
    weights = (weight, weight if heads.by_group else weight[heads.values :].clone())
    tensors = (projected, x if hidden else gates, *weights, *own, *states, out, scratch)
    trial.launch(_grid(sequences, heads), tensors, (1,))
    taps, a_log, dt_bias, gain = (each.double() for each in own)
    wanted = DeltaLayer(heads, taps, a_log, dt_bias, gain, c["EPS"]).reference(exact, window.double(), memory.double())
    for got, want, slack in zip((out, *states), (*wanted, torch.tensor([5 + c["COUNTS"]])), (4, 0, 4, 0)):
        trial.expect(got, want, slack)
