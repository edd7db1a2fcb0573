"""Chooses the prefill kernels' blocks, and launches them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ....formats.bit_fields import ceil_div
from ...device import GpuInfo
from .. import attention
from ..attention import Prologue, Scores
from ..attention.table import KVTable
from ..runtime.launcher import device_for, kernel_variant
from ..runtime.memory import readable
from ..runtime.options import power_of_two
from .jit import append_kernel, prefill_kernel

WIDEST_HEAD = 256


def obstacle(k: Tensor, v: Tensor, prologue: Prologue) -> str | None:
    """What these kernels cannot take, though the decoding kernel can."""
    if max(k.shape[2], v.shape[2]) > WIDEST_HEAD:
        return f"its heads are wider than the {WIDEST_HEAD} that a prompt's attention takes"
    if prologue.rope_query is not None or (prologue.temperature and prologue.norms):
        return "a prompt's attention takes no latent cache, and no temperature after a norm"
    return None


def attend(q: Tensor, k: Tensor, v: Tensor, table: KVTable, layer: int, scores: Scores, prologue: Prologue) -> Tensor:
    """As `attention.attend`."""
    if reason := attention.obstacle(q, k, v, table.layers[layer]) or obstacle(k, v, prologue):
        raise ValueError(f"Cannot attend in layer {layer}: {reason}")
    if prologue.temperature:
        q = q * prologue.temperature.factors().to(q.dtype)[:, None, None]
    q, k, v = (
        each if each[0].is_contiguous() and each.data_ptr() % 16 == 0 else readable(each.clone()) for each in (q, k, v)
    )
    (rows, heads, _), (_, kv_heads, dv) = q.shape, v.shape
    cos, sin = map(readable, prologue.rotary) if prologue.rotary else (q, q)
    q_weight, k_weight = (readable(norm.weight) if norm else q for norm in prologue.norms or (None, None))
    sinks = q if scores.sinks is None else readable(scores.sinks)

    device, tokens, numbers = device_for(q.device), rows // table.sequences, table.numbers.view(q.dtype)
    out = q.new_empty(rows, heads, dv)
    arguments = (table.entry_of(layer), cos.shape[-1] if prologue.rotary and len(cos) > 1 else 0, tokens)
    appending, attending = constexprs(q, k, v, scores, prologue, table.page, device.gpu)
    for kernel, constants, own_heads, tensors in (
        (append_kernel, appending, kv_heads, (k, v, numbers, cos, sin, k_weight)),
        (prefill_kernel, attending, heads, (q, out, numbers, cos, sin, q_weight, sinks)),
    ):
        grid = (own_heads, ceil_div(tokens, constants["BLOCK_M"]), table.sequences)
        device.launch(kernel_variant(kernel, tensors, constants), grid, tensors, arguments)
    return out if prologue.gate is None else out.mul_(prologue.gate.sigmoid())


def constexprs(
    q: Tensor, k: Tensor, v: Tensor, scores: Scores, prologue: Prologue, page: int, gpu: GpuInfo
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of the kernel that appends, and of the one that attends."""
    (_, heads, dk), (_, kv_heads, dv) = q.shape, v.shape
    block_dk, block_dv = max(power_of_two(dk), 16), max(power_of_two(dv), 16)
    shared = {"PAGE": page, "KV_HEADS": kv_heads, "DK": dk, "DV": dv, "BLOCK_DK": block_dk, "BLOCK_DV": block_dv}
    shared |= prologue.constexprs()
    q_norm, k_norm, v_norm = (shared.pop(f"{each}_NORM") for each in "QKV")
    appending = {"K_STRIDE": k.stride(0), "V_STRIDE": v.stride(0), "NORM": k_norm, "V_NORM": v_norm}
    appending |= {"BLOCK_M": 16, "num_warps": 4}
    attending: dict[str, Any] = {"Q_STRIDE": q.stride(0), "GROUP": heads // kv_heads, "SINKS": scores.sinks is not None}
    attending |= {
        "NORM": q_norm,
        "SCALE": scores.scale,
        "SOFTCAP": scores.softcap,
        **_blocks(max(block_dk, block_dv), q, gpu),
    }
    return shared | appending, shared | attending


def _blocks(width: int, q: Tensor, gpu: GpuInfo) -> dict[str, int]:
    """Shared memory holds the queries, and a tile of keys and values for each stage."""
    if not gpu.has_tensor_cores(q.dtype) or q.element_size() > 2 or gpu.capability < (8, 0):
        return {"BLOCK_M": 16, "BLOCK_T": 16, "num_warps": 4, "num_stages": 1}
    if gpu.capability[0] == 9 and width <= 128:
        return {"BLOCK_M": 64, "BLOCK_T": 64, "num_warps": 4, "num_stages": 3}
    return {"BLOCK_M": 64, "BLOCK_T": 64 if width <= 128 else 32, "num_warps": 4, "num_stages": 2}
