"""The solver on single matrices, against the paper's own formula in float64 and against auto-gptq."""

import pytest
import torch

from compat_patches.quantizing.hessian import Hessian
from compat_patches.quantizing.recipe import Recipe
from compat_patches.quantizing.solver import solve
from tests.patches.libraries import upstream

K, N = 160, 48  # more than one block of rows
RECIPE = Recipe(4, 32)


@pytest.fixture
def weight():
    return 0.05 * torch.randn(K, N)


@pytest.fixture
def inputs():
    """Makes tokens whose channels are correlated, and a few of them loud, as in a real model."""
    mixing = torch.randn(K, K) * torch.logspace(0, -1.5, K)[:, None] * (1 + 5 * (torch.rand(K) < 0.05))
    return lambda tokens: torch.randn(tokens, K) @ mixing


def factor_of(x, damp_percent=0.1):
    hessian = Hessian(K, x.device)
    for part in x.chunk(3):
        hessian.add(part)
    return hessian.factor(damp_percent)


def rounded(weight, factor, recipe=RECIPE, update=None):
    return solve(weight, factor, recipe, update).pack(slice(None), recipe).dequantize(torch.float32)


def loss(x, error):
    return float((x @ error).square().sum())


@pytest.mark.parametrize(
    "recipe", [RECIPE, Recipe(3, 64, sym=False, desc_act=True), Recipe(2, -1, sym=False, zero_offset=0), Recipe(8, 128)]
)
def test_the_codes_are_those_of_the_papers_update(recipe, weight, inputs):
    """Round a row, move the rest by its error times a column of the inverse Hessian, and drop it from that inverse."""
    x = inputs(9600)
    solution = solve(weight, factor_of(x), recipe)
    hessian = x.double().T @ x.double()
    order = hessian.diagonal().argsort(descending=True)
    inverse = (hessian + torch.diag(0.01 * hessian.diagonal() + 0.1 * hessian.diagonal().mean())).inverse()
    rest, codes = weight.double(), torch.empty(K, N)
    for k in order:
        scales, zeros = solution.scales[solution.g_idx[k]], solution.zeros[solution.g_idx[k]]
        codes[k] = ((rest[k] / scales).round() + zeros).clamp(0, 2**recipe.bits - 1)
        rest = rest - torch.outer(inverse[k] / inverse[k, k], rest[k] - (codes[k] - zeros) * scales)
        inverse = inverse - torch.outer(inverse[k], inverse[k]) / inverse[k, k]
    assert (solution.codes == codes).all(0).float().mean() > 0.95  # one near tie changes the rest of its column
    assert torch.equal(solution.g_idx[order], solution.g_idx.sort().values) or not recipe.desc_act


@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_it_does_better_than_auto_gptq_on_unseen_tokens(bits, sym, weight, inputs):
    x, unseen, layer = inputs(2000), inputs(2000), torch.nn.Linear(K, N, bias=False)
    layer.weight.data = weight.T.clone()
    theirs = upstream("auto_gptq.quantization").GPTQ(layer)
    theirs.quantizer.configure(bits, perchannel=True, sym=sym)
    theirs.add_batch(x, None)
    theirs.fasterquant(percdamp=0.1, group_size=32)
    ours = rounded(weight, factor_of(x), Recipe(bits, 32, sym))
    assert loss(unseen, weight - ours) < loss(unseen, weight - layer.weight.data.T)


@pytest.mark.parametrize("tokens", [3, 20])
def test_a_few_tokens_and_no_damping_do_no_harm(tokens, weight, inputs):
    unseen, calibrated = inputs(2000), rounded(weight, factor_of(inputs(tokens), 1e-9))
    assert loss(unseen, weight - calibrated) < loss(unseen, weight - rounded(weight, None))


def test_an_input_that_was_silent_keeps_its_weights(weight, inputs):
    x = inputs(500)
    x[:, :5] = 0
    assert (rounded(weight, factor_of(x)) - weight)[:5].norm() < 0.2 * weight[:5].norm()
    assert factor_of(0 * x) is None


@pytest.mark.parametrize("sym", [True, False])
def test_without_data_each_weight_goes_to_its_nearest_level(sym, weight):
    weight[:32, 0], weight[32:64, 0] = 0, 0.1
    recipe = Recipe(4, 32, sym)
    steps = solve(weight, None, recipe).scales.repeat_interleave(32, 0)
    assert ((rounded(weight, None, recipe) - weight).abs() <= 0.51 * steps).all()
    assert (steps.view(-1, 32, N)[:, 0] <= weight.view(-1, 32, N).abs().amax(1) / 6.99 + 1e-7).all()


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("size", [0.0005, 0.002])
def test_a_small_update_of_rounded_weights_is_kept(size, is_calibrated, weight, inputs):
    x = inputs(2000) if is_calibrated else torch.eye(K)
    base, factor = rounded(weight, None), factor_of(x) if is_calibrated else None
    update = size * torch.randn(K, 4) @ torch.randn(4, N) / 2

    def kept(result):
        return float(((x @ (result - base)) * (x @ update)).sum()) / loss(x, update)

    assert 0.8 < kept(rounded(base + update, factor, update=update)) < 1.25
    assert 0.6 < kept(rounded(base + update, factor)) < 1.4, "as a merged model gives it"


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_dequantized_weight_goes_back_to_its_grid(dtype, is_calibrated, weight, inputs):
    stored = rounded(weight, None).to(dtype).float()
    error = rounded(stored, factor_of(inputs(2000)) if is_calibrated else None) - stored
    assert error.norm() < 0.5 * torch.finfo(dtype).eps * stored.norm()


def test_the_errors_that_keep_an_update_do_not_line_up_with_it():
    """The direction in which an adapter writes is the one that the model is most sensitive to."""
    base, writes = rounded(0.05 * torch.randn(K, 1024), None), torch.randn(1024).sign()
    update = 0.0003 * torch.randn(K, 1) * writes
    error = rounded(base + update, None, update=update) - base - update
    assert (error @ writes).norm() < 2 * error.norm()  # which it equals if they are independent


def test_weights_beyond_float16_are_refused(weight):
    with pytest.raises(ValueError, match="too large for scales"):
        rounded(1e8 * weight, None)
