"""The gated delta rule's kernels, against a float64 loop over the tokens."""

import pytest
import torch
from torch.nn import functional

from compat_patches.kernels.triton.delta_rule import chunks, convolution
from compat_patches.kernels.triton.delta_rule.step import DeltaLayer, Heads, States
from tests.conftest import GPUS
from tests.oracle import TOLERANCE, relative_error

from .test_decoding import skip_unless_supported

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
HEADS = [Heads(1, 3, 24, 40, False), *[Heads(16, 32, 128, 128, False)] * bool(GPUS)]


def exact_rule(q, k, v, g, beta, state):
    q, k = (functional.normalize(x.double(), dim=-1).repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state, outputs = state.double(), []
    for t in range(v.shape[1]):
        key, strength = k[:, t, :, :, None], beta[:, t, :, None, None].double()
        state = g[:, t, :, None, None].double().exp() * state
        state = state - strength * key @ (key.mT @ state - v[:, t, :, None].double())
        outputs.append((q[:, t, :, None] @ state)[:, :, 0] / k.shape[3] ** 0.5)
    return torch.stack(outputs, 1), state


def exact_convolution(x, taps):
    padded = functional.pad(x.double().mT, (taps.shape[1] - 1, 0))
    return functional.silu(functional.conv1d(padded, taps.double()[:, None], groups=len(taps))).mT


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", HEADS)
def test_a_prompt_in_two_parts(heads, dtype, device):
    """One head forgets at once and one never, and the second sequence repeats one token, which makes all keys equal."""
    skip_unless_supported(dtype, device)
    tokens, (keys, values, dk, dv, _) = 700 if GPUS else 45, heads
    x, taps = (
        torch.randn(shape, device=device).to(dtype) for shape in ((2, tokens, heads.channels), (heads.channels, 4))
    )
    x[1] = x[1, 0].clone()
    mixed = convolution.convolved(x, taps)
    assert relative_error(mixed, exact_convolution(x, taps)) < TOLERANCE[dtype]

    parts = mixed.split([keys * dk, keys * dk, values * dv], -1)
    q, k, v = (part.view(2, tokens, n, -1) for part, n in zip(parts, (keys, keys, values)))
    g, beta = -torch.rand(2, tokens, values, device=device) / 4, torch.rand(2, tokens, values, device=device).to(dtype)
    g[..., 0], g[..., 1] = g[..., 0] * 400, 0
    first, state = chunks.delta_rule(*(each[:, :5] for each in (q, k, v, g, beta)), None)
    second, state = chunks.delta_rule(*(each[:, 5:] for each in (q, k, v, g, beta)), state)
    wanted = exact_rule(q, k, v, g, beta, torch.zeros_like(state))
    for got, want in zip((torch.cat([first, second], 1), state), wanted):
        assert relative_error(got.flatten(2), want.flatten(2)) < max(2 * TOLERANCE[dtype], 1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", HEADS)
def test_steps(heads, dtype, device):
    skip_unless_supported(dtype, device)
    (keys, values, dk, dv, _), sequences, steps = heads, 9 if GPUS else 2, 50 if GPUS else 3

    def noise(*shape):
        return torch.randn(shape, device=device).to(dtype)

    layer = DeltaLayer(heads, noise(heads.channels, 4), noise(values), noise(values), noise(dv), 1e-6)
    x, weights = noise(sequences, steps, 48), [noise(values, 48) / 4 for _ in "ba"]
    projected, memory = noise(sequences, steps, heads.channels + values * dv), noise(sequences, values, dk, dv).float()
    states = States(noise(sequences, heads.channels, 4).zero_(), memory.clone(), torch.tensor(7, device=device))

    out = torch.stack([layer.step(projected[:, t], x[:, t], weights, states) for t in range(steps)], 1)

    inputs, z = projected.split([heads.channels, values * dv], -1)
    parts = exact_convolution(inputs, layer.taps).split([keys * dk, keys * dk, values * dv], -1)
    q, k, v = (part.reshape(sequences, steps, n, -1) for part, n in zip(parts, (keys, keys, values)))
    b, a = (x.double() @ weight.double().T for weight in weights)
    g = -layer.a_log.double().exp() * functional.softplus(a + layer.dt_bias)
    o, memory = exact_rule(q, k, v, g, b.sigmoid(), memory)
    o = (o / (o.square().mean(-1, keepdim=True) + 1e-6).sqrt() * layer.norm_weight).flatten(2) * functional.silu(
        z.double()
    )
    assert relative_error(out, o) < max(TOLERANCE[dtype], 1e-4)
    assert relative_error(states.memory.flatten(1), memory.flatten(1)) < 1e-4
    assert torch.equal(states.window[..., -3:], inputs[:, -3:].mT) and states.tokens == 7 + steps
