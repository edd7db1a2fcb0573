"""On the CPU, a layer takes the form of torch's int4 operator, or else goes through its weight in blocks."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from compat_patches import kernels
from compat_patches.formats.cpu_blocks import CpuBlocks, outputs_per_block
from compat_patches.kernels import blockwise, cpu
from compat_patches.kernels.device import gpu_info
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.passes.prepare import prepare
from compat_patches.passes.shard import hand_to_fsdp
from tests.kernels.calls import linear, packed
from tests.oracle import TOLERANCE, assert_product, random_weight, relative_error
from tests.processes import run_python
from tests.training.twins import logits, write_twins

ROUNDING = 4e-3  # of the operator, which works in bfloat16
WEIGHTS = {
    "awq": ("awq", 384, 192, 128, {}),
    "gptq": ("gptq", 384, 192, 32, {}),
    "one-group": ("gptq", 512, 192, 512, {"v2": True}),
    "odd-group": ("awq", 384, 192, 96, {"dtype": torch.bfloat16}),
    "short-last-group": ("gptq", 448, 192, 128, {}),
    "act-order": ("gptq", 384, 192, 64, {"act_order": True}),
    "float-zeros": ("float-zeros", 384, 192, 64, {}),
}
needs_operator = pytest.mark.skipif(not outputs_per_block(), reason="needs a CPU with AVX2")


@pytest.fixture(autouse=True)
def without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    forget_back_ends()
    yield
    forget_back_ends()


def forget_back_ends():
    gpu_info.cache_clear()
    kernels.choose_kernel.cache_clear()


def weight_of(case):
    *arguments, options = WEIGHTS[case]
    return random_weight(*arguments, **options)


def prepared(weight, bias=None):
    layer = QuantizedLinear(packed(copy.deepcopy(weight), bias)).eval()
    prepare(layer)
    return layer


def converted(weight, bias=None):
    layer = prepared(weight, bias)
    assert error_of(layer, weight, bias=bias) < ROUNDING and isinstance(layer.layout, CpuBlocks)
    return layer


def error_of(layer, weight, rows=(1, 1), dtype=torch.float32, bias=None):
    x = torch.randn(*rows, len(weight.dense)).to(dtype)
    out = layer(x)
    assert out.dtype == dtype
    return relative_error(out, x.double() @ weight.dense + (0 if bias is None else bias))


def assert_same_state(layer, other):
    state, expected = layer.state_dict(), other.state_dict()
    assert list(state) == list(expected)
    assert all(state[name].dtype == t.dtype and torch.equal(state[name], t) for name, t in expected.items())


@needs_operator
@pytest.mark.parametrize("case", WEIGHTS)
def test_the_operator(case):
    weight, bias = weight_of(case), torch.randn(192)
    layer = converted(weight, bias)
    for rows in [(1, 1), (1, 1), (), (3, 5), (128,)]:
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            assert error_of(layer, weight, rows, dtype, bias) < 1.5 * ROUNDING
    assert error_of(layer, weight, (129,), bias=bias) < TOLERANCE[torch.float32]
    assert error_of(layer, weight, dtype=torch.float64, bias=bias) < 1e-12
    assert layer(torch.empty(0, layer.in_features)).shape == (0, 192)
    with pytest.raises(ValueError, match="the input has shape"):
        layer(torch.randn(1, 100))
    assert relative_error(layer.weight.T, weight.dense) < 1e-7
    assert_same_state(layer, prepared(weight, bias))


@needs_operator
def test_the_codes_are_held_once_and_change_form_only_at_a_call():
    weight = weight_of("awq")
    layer = prepared(weight)
    assert torch.equal(layer.qweight, weight.qweight)
    old = weakref.ref(layer.qweight)
    with torch.inference_mode():
        x = torch.randn(1, 384)
        assert torch.equal(layer(x), layer(x))
    assert old() is None and not layer.qweight.is_inference()
    assert sum(t.nbytes for t in layer.buffers()) == sum(t.nbytes for t in weight[1:4])


@needs_operator
@pytest.mark.parametrize("case", ["awq", "act-order"])
def test_training_and_tracing(case):
    weight = weight_of(case)
    for layer in (prepared(weight), converted(weight)):
        x, grad = torch.randn(2, 384, requires_grad=True), torch.randn(2, 192)
        out = layer(x)
        out.backward(grad)
        assert_product(out, x, weight)
        assert relative_error(x.grad, grad.double() @ weight.dense.T) < 2e-6
    assert error_of(torch.compile(layer, backend="aot_eager", fullgraph=True), weight) < ROUNDING


@needs_operator
@pytest.mark.parametrize("case", ["awq", "gptq", "act-order"])
def test_it_follows_changes(case, device, patches):
    weight, other = weight_of(case), weight_of(case)
    layer = converted(weight)
    layer.scales.mul_(2)
    assert error_of(layer, weight._replace(dense=2 * weight.dense)) < ROUNDING
    layer.load_state_dict(prepared(other).state_dict())
    assert error_of(layer, other) < ROUNDING
    assert layer.load_state_dict({}, strict=False).missing_keys == list(layer.state_dict())
    for name, tensor in prepared(weight).state_dict().items():
        setattr(layer, name, tensor)
    assert error_of(layer, weight) < ROUNDING and isinstance(layer.layout, CpuBlocks)

    assert converted(weight).to("meta").qweight.shape == weight.qweight.shape
    x = torch.randn(1, 384, device=device).half()
    assert relative_error(converted(weight).to(device)(x).cpu(), x.cpu().double() @ weight.dense) < ROUNDING
    sharded = converted(weight)
    hand_to_fsdp(sharded)
    assert error_of(sharded, weight) < 2e-6 and torch.equal(sharded.qweight, weight.qweight)

    patches(COMPAT_PATCHES_KERNELS="torch")
    assert error_of(layer, weight) < 2e-6 and error_of(prepared(weight), weight) < 2e-6


@needs_operator
def test_threads_may_share_the_first_call():
    weight = weight_of("act-order")
    with ThreadPoolExecutor(4) as pool:
        for layer in [prepared(weight) for _ in range(5)]:
            assert max(pool.map(error_of, [layer] * 4, [weight] * 4)) < ROUNDING


ON_ANOTHER_CPU = """
import pickle, sys, torch
layer, x, exact = pickle.load(open(sys.argv[1], "rb"))
print(float((layer(x) - exact).norm() / exact.norm()), layer.qweight.shape[-1])
"""


@pytest.mark.slow
@needs_operator
def test_a_pickle_runs_on_another_cpu(tmp_path, monkeypatch):
    weight, x = weight_of("act-order"), torch.randn(1, 384)
    layer = converted(weight)
    (tmp_path / "layer").write_bytes(pickle.dumps((layer, x, x.double() @ weight.dense)))
    assert isinstance(layer.layout, CpuBlocks)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    error, bytes_per_block = run_python("-c", ON_ANOTHER_CPU, tmp_path / "layer").stdout.split()
    assert float(error) < ROUNDING and bytes_per_block == "16"


@pytest.mark.parametrize("fault", [lambda *_: 1 / torch.zeros(64, 128), lambda *_: torch.no_such_operator])
def test_an_operator_that_is_missing_or_reads_another_form_is_not_used(fault, monkeypatch):
    monkeypatch.setattr(cpu, "_operator", fault)
    monkeypatch.setattr(cpu, "has_operator", cpu.has_operator.__wrapped__)
    weight = weight_of("awq")
    assert error_of(prepared(weight), weight) < 2e-6


@pytest.mark.parametrize(
    "sizes", [("awq", 512, 200, 128), ("gptq", 512, 192, 16), ("gptq", 512, 192, 128, 8), ("awq", 256, 256, 128)]
)
def test_layers_that_do_not_suit_the_operator_are_exact(sizes):
    weight = random_weight(*sizes)
    assert error_of(prepared(weight), weight) < 2e-6


@needs_operator
@pytest.mark.parametrize(("form", "family"), [("compressed-tensors", "llama"), ("act-order", "mixtral")])
def test_a_loaded_model(form, family, tmp_path, monkeypatch, patches):
    monkeypatch.setattr(cpu, "_LARGEST_EXACT", 0)
    twins = write_twins(tmp_path, form, family)
    model = twins.packed().cpu()
    before = copy.deepcopy(model)
    exact = logits(twins.dense().cpu())
    errors = (logits(model) - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.quantile(0.8) < 0.03  # rounding may send a token to another expert
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, QuantizedLinear)}
    assert all(isinstance(layers[path].layout, CpuBlocks) for path in layers if path.endswith("o_proj"))
    assert_same_state(model, before)
    assert relative_error(logits(model.dequantize()), exact) < 1e-4


@pytest.mark.parametrize("weights_per_block", [1, 64 * 72, 3 * 128 * 72])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        *((("gptq", 512, 72, 128, bits), {}) for bits in (2, 3, 4, 8)),
        (("awq", 512, 72, 128), {}),
        (("awq", 480, 72, 96), {}),
        (("gptq", 480, 72, 480), {}),
        (("gptq", 500, 72, 128), {}),
        (("gptq", 512, 72, 128), {"act_order": True}),
        (("float-zeros", 512, 72, 64), {}),
        (("hqq", 512, 72, 8), {}),
    ],
)
def test_blocks_of_any_size(sizes, options, weights_per_block, monkeypatch):
    monkeypatch.setattr(blockwise, "_WEIGHTS_PER_BLOCK", weights_per_block)
    weight, bias = random_weight(*sizes, **options), torch.randn(72)
    for rows in (1, 3, 70):
        x = torch.randn(512, rows).T[:, : sizes[1]]
        assert_product(linear(x, weight, bias), x, weight, bias)
    with torch.autocast("cpu"):
        assert_product(linear(x[:1], weight), x[:1], weight)


@pytest.mark.parametrize("options", [{}, {"act_order": True}])
def test_one_token_expands_no_whole_layer(options, monkeypatch):
    monkeypatch.setattr(blockwise, "_WEIGHTS_PER_BLOCK", 1 << 14)
    weight = random_weight("gptq", 1024, 256, 128, **options)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        linear(torch.randn(1, 1024), weight)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= weight.qweight.nbytes
