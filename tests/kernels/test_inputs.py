"""The layer takes what `nn.Linear` takes, and names the cause when it cannot."""

import gc
import weakref

import pytest
import torch

from tests.oracle import TOLERANCE, assert_product, random_weight, relative_error

from .calls import expand, linear

K = N = 128


@pytest.fixture
def weight(device):
    return random_weight("gptq", K, N, 64, device=device)


def misaligned(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


VIEWS = {
    "one dimension": lambda new: new(K),
    "four dimensions": lambda new: new(2, 1, 3, K),
    "last token of a batch": lambda new: new(3, 5, K)[:, -1:],
    "column slice": lambda new: new(4, 2 * K)[:, 7 : 7 + K],
    "transposed": lambda new: new(K, 5).T,
    "expanded": lambda new: new(1, K).expand(4, K),
    "misaligned": lambda new: misaligned(new(3, K)),
    "parameter": lambda new: torch.nn.Parameter(new(3, K), requires_grad=False),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_rank_strides_and_alignment(view, weight, back_end):
    x = VIEWS[view](lambda *shape: torch.randn(shape).to(weight.scales))
    assert_product(linear(x, weight), x, weight)


@pytest.mark.parametrize("change", [misaligned, lambda t: torch.stack([t, t], -1)[..., 0]])
def test_weights_of_any_strides_and_alignment(change, weight, back_end):
    odd = weight._replace(**{name: change(getattr(weight, name)) for name in ("qweight", "scales", "zeros")})
    x, bias = torch.randn(3, K).to(weight.scales), torch.randn(N).to(weight.scales)
    assert_product(linear(x, odd, change(bias)), x, weight, bias)


@pytest.mark.parametrize("leading", [(0,), (0, 4), (1, 0), (2, 3, 0)])
def test_no_rows(leading, weight, back_end):
    x = weight.scales.new_empty(*leading, K).requires_grad_()
    out = linear(x, weight)
    assert (out.shape, out.dtype) == ((*leading, N), x.dtype)
    out.sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("format", ["awq", "gptq", "hqq"])
@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 2)])
def test_gradients(format, leading, back_end, device):
    weight = random_weight(format, K, 256, 128 if format != "hqq" else 64, device=device)
    x = torch.randn(*leading, K).to(weight.scales).requires_grad_()
    bias = torch.randn(256).to(weight.scales).requires_grad_()
    grad = torch.randn(*leading, 256).to(x)
    linear(x, weight, bias).backward(grad)
    assert relative_error(x.grad, grad.double() @ weight.dense.T) < TOLERANCE[x.dtype]
    assert relative_error(bias.grad, grad.double().reshape(-1, 256).sum(0)) < TOLERANCE[x.dtype]


def test_gradient_of_the_bias_alone(weight):
    bias = torch.zeros(N).to(weight.scales).requires_grad_()
    linear(torch.randn(5, K).to(weight.scales), weight, bias).sum().backward()
    assert torch.equal(bias.grad, torch.full_like(bias, 5))


BAD_WEIGHTS = {
    r"qweight has shape \(15, 128\)": lambda w: w._replace(qweight=w.qweight[:-1]),
    r"scales has shape \(1, 128\).*needs \(2, 128\)": lambda w: w._replace(scales=w.scales[:1]),
    r"qzeros has shape \(2, 8\)": lambda w: w._replace(zeros=w.zeros[:, :8]),
    r"g_idx has shape \(64,\)": lambda w: w._replace(g_idx=w.g_idx[:64]),
    "qweight is torch.int64": lambda w: w._replace(qweight=w.qweight.long()),
    "g_idx holds groups 1 to 2": lambda w: w._replace(g_idx=w.g_idx + 1),
    "g_idx holds groups -1 to 0": lambda w: w._replace(g_idx=w.g_idx - 1),
    "5 bits are not supported": lambda w: w._replace(layout=("gptq", 5, K, N, 64, 1)),
    "outputs of 8": lambda w: w._replace(layout=("awq", 4, K, N - 4, 64, 0)),
}


@pytest.mark.parametrize("message", BAD_WEIGHTS)
def test_bad_weights_are_named_even_after_a_good_call(message, weight, back_end):
    x = torch.randn(2, K).to(weight.scales)
    linear(x, weight)
    with pytest.raises((ValueError, TypeError), match=message):
        linear(x, BAD_WEIGHTS[message](weight))


def test_bad_inputs_are_named(weight, back_end):
    x = torch.randn(2, K).to(weight.scales)
    with pytest.raises(ValueError, match=r"the input has shape \(2, 64\).*128 inputs"):
        linear(x[:, :64], weight)
    with pytest.raises(TypeError, match=r"the input is torch\.int32"):
        linear(x.int(), weight)
    with pytest.raises(ValueError, match=r"bias has shape \(5,\)"):
        linear(x, weight, x.new_zeros(5))


def test_tensors_on_different_devices_are_named(weight, device):
    x, elsewhere = torch.randn(2, K).to(weight.scales), "cpu" if device == "cuda" else "meta"
    with pytest.raises(RuntimeError, match=f"scales is on {elsewhere} and qweight is on {device}"):
        linear(x, weight._replace(scales=weight.scales.to(elsewhere)))
    with pytest.raises(RuntimeError, match=f"the input is on {elsewhere} and qweight is on {device}"):
        linear(x.to(elsewhere), weight)


def test_all_zero_g_idx_is_a_placeholder(weight, back_end):
    x = torch.randn(2, K).to(weight.scales)
    assert_product(linear(x, weight._replace(g_idx=torch.zeros_like(weight.g_idx))), x, weight)


def test_writing_to_the_weights_takes_effect(weight, back_end, device):
    x = torch.randn(2, K).to(weight.scales)
    linear(x, weight)
    other = random_weight("gptq", K, N, 64, device=device, act_order=True)
    for mine, theirs in zip(weight[1:5], other[1:5]):
        mine.copy_(theirs)
    assert_product(linear(x, weight), x, other)


def test_nothing_cached_outlives_the_weights(device):
    weight = random_weight("gptq", K, N, 64, device=device)
    linear(torch.randn(2, K).to(weight.scales), weight)
    references = [weakref.ref(tensor) for tensor in weight[1:5]]
    del weight
    gc.collect()
    assert not any(reference() is not None for reference in references)


@pytest.mark.parametrize("sizes", [("awq", 208, 40, 16), ("gptq", 160, 96, 64), ("hqq", 100, 42, 6)])
def test_what_lies_around_the_tensors_is_never_used(sizes, device):
    """Each sits between NaNs, or between words that decode to something else."""

    def fenced(tensor):
        fence = tensor.new_full((4096,), float("nan") if tensor.is_floating_point() else 119)
        return torch.cat([fence, tensor.flatten(), fence])[4096:-4096].view(tensor.shape)

    weight = random_weight(*sizes, device=device)
    inside = weight._replace(**{name: fenced(getattr(weight, name)) for name in ("qweight", "scales", "zeros")})
    bias = torch.randn(sizes[2]).to(weight.scales)
    for rows in (3, 50):
        x = torch.randn(rows, sizes[1]).to(weight.scales)
        assert torch.equal(linear(fenced(x), inside, fenced(bias)), linear(x, weight, bias))
    assert torch.equal(expand(inside, torch.float16), expand(weight, torch.float16))
