"""Our kernels for the convolution and the gated delta rule of a packed hybrid model's prompt."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from compat_patches.decoding.fusion.probing import agree, noise, outcome_of
from compat_patches.editor import Function
from compat_patches.graphs.code import is_foreign
from compat_patches.graphs.shadow import modules_outside_experts
from compat_patches.kernels.device import GpuInfo, gpu_info
from compat_patches.kernels.interface import Unavailable
from compat_patches.kernels.triton.delta_rule import chunks, convolution, reference
from compat_patches.layers.tracing import is_compiling

from ..._shared.scoped import setting, substituted
from .frontend import PACKAGES
from .recurrent import DELTA_LAYER

_RULE, _CONVOLUTION = "torch_chunk_gated_delta_rule", "causal_conv1d_fn"
_is_generating = ContextVar("is_generating", default=False)


@contextmanager
def with_prompt_kernels(model: Any) -> Iterator[None]:
    """Replaces two functions of the family's source, for the calling thread, where they compute what ours do."""
    is_hybrid = DELTA_LAYER in (getattr(model.config.get_text_config(), "layer_types", None) or ())
    sources = {type(module).__module__ for _, module in modules_outside_experts(model)} if is_hybrid else ()
    with ExitStack() as contexts, setting(_is_generating, True):
        for source in filter(lambda each: hasattr(each, _RULE), map(sys.modules.get, sources)):
            functions = {name: _replacement(name, vars(source)[name]) for name in _OURS if hasattr(source, name)}
            contexts.enter_context(substituted(source, **functions))
        yield


@functools.cache
def _replacement(name: str, own: Function) -> Function:
    """The same object in every call, since a graph is dropped when a function that it may reach is replaced."""
    ours, is_same, package = _OURS[name]
    if package in sys.modules or is_foreign(own, PACKAGES) or not outcome_of(lambda: is_same(own)):
        return own

    def replacement(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_plain = _is_generating.get() and not (
            is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled()
        )
        try:
            result = (
                ours(x, *args, **kwargs) if is_plain and x.numel() and isinstance(gpu_info(x.device), GpuInfo) else None
            )
        except Unavailable:
            result = None
        return own(x, *args, **kwargs) if result is None else result

    return replacement


def _rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None] | None:
    are_alike = (
        query.shape == key.shape
        and query.dtype is key.dtype is value.dtype
        and g.shape == beta.shape == value.shape[:3]
    )
    if not (use_qk_l2norm_in_kernel and are_alike) or cu_seqlens is not None or key.shape[3] > chunks.WIDEST_KEY:
        return None
    out, state = chunks.delta_rule(query, key, value, g, beta, initial_state)
    return out, state if output_final_state else None


def _is_the_rule(own: Function) -> bool:
    (q, k, v), (g, beta), state = noise(0, 3, 1, 5, 2, 8), noise(1, 2, 1, 5, 2).sigmoid(), noise(2, 1, 2, 8, 8)
    got = own(
        q, k, v, g=-g, beta=beta, initial_state=state.clone(), output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    return all(agree(*pair, sums=True) for pair in zip(got, reference.delta_rule(q, k, v, -g, beta, state)))


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    seq_idx: Any = None,
    **_: Any,
) -> Tensor | None:
    if bias is not None or activation != "silu" or dilation != 1 or seq_idx is not None or x.shape[1] != len(weight):
        return None
    return convolution.convolved(x.transpose(1, 2), weight).transpose(1, 2)


def _is_the_convolution(own: Function) -> bool:
    x, weight = noise(0, 1, 6, 8), noise(1, 8, 4)
    return agree(own(x.mT.clone(), weight, None, activation="silu").mT, reference.convolved(x, weight), sums=True)


# Ours, a test of transformers' function, and the package whose kernel that runs if it is installed.
_OURS: dict[str, tuple[Function, Function, str]] = {
    _RULE: (_rule, _is_the_rule, "fla"),
    _CONVOLUTION: (_convolution, _is_the_convolution, "causal_conv1d"),
}
