"""A gated delta layer's work on several tokens of each sequence, from its projections up to its norm."""

import torch
from torch import Tensor

from . import chunks, convolution
from .step import DeltaLayer, States


def take_tokens(
    layer: DeltaLayer, projected: Tensor, gates: Tensor, states: States, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """The rule's output and z, with a row for each token and head. The states take in the first `tokens` of each row.

    `projected` holds q, k, v and z, and `gates` b and a, both as [sequences, width, columns].
    """
    heads, (sequences, width, _), taps = layer.heads, projected.shape, layer.taps.shape[1]
    *qkv, z, b, a = (
        part.unflatten(0, (sequences, width)) for part in heads.split(projected.flatten(0, 1), gates.flatten(0, 1))
    )
    sizes, inputs = [part.shape[2] for part in qkv], projected.new_empty(sequences, taps + width, heads.channels)
    inputs[:, :taps] = states.window.mT
    for place, part in zip(inputs[:, taps:].split(sizes, 2), qkv):
        place.copy_(part)
    mixed = convolution.convolved(inputs, layer.taps)[:, taps:].split(sizes, 2)
    q, k, v = (part.unflatten(2, (n, -1)) for part, n in zip(mixed, (heads.keys, heads.keys, heads.values)))

    # A token that neither decays the memory nor writes to it leaves no trace.
    columns = torch.arange(max(width, taps), device=tokens.device)
    is_real = columns[:width, None] < tokens
    g = layer.a_log.float().exp().neg() * torch.nn.functional.softplus(a.float() + layer.dt_bias)
    out, memory = chunks.delta_rule(q, k, v, g * is_real, b.sigmoid() * is_real, states.memory)

    states.window.copy_(inputs.index_select(1, tokens + columns[:taps]).mT)
    states.memory.copy_(memory)
    if states.tokens is not None:
        states.tokens.add_(tokens)
    return out.view(-1, heads.value_width), z.reshape(-1, heads.value_width)
