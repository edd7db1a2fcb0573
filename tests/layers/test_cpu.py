"""On the CPU, a layer takes the layout of one of torch's 4-bit operators, or else goes through its weight in blocks."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from compat_patches.formats.cpu_layouts import CpuBlocks, CpuRows, outputs_per_block
from compat_patches.kernels import blockwise, cpu
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.passes.prepare import prepare
from compat_patches.passes.shard import hand_to_fsdp
from tests.kernels.calls import linear, packed
from tests.oracle import TOLERANCE, assert_product, random_weight, relative_error
from tests.processes import run_python
from tests.training.twins import logits, write_twins

ROUNDING = {torch.bfloat16: 6e-3, torch.float16: 4e-4, torch.float32: 2e-6}
LAYOUTS = {torch.bfloat16: CpuBlocks, torch.float16: CpuRows, torch.float32: CpuRows}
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
both_operators = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
pytestmark = pytest.mark.usefixtures("without_the_interpreter")


def weight_of(case):
    *arguments, options = WEIGHTS[case]
    return random_weight(*arguments, **options)


def prepared(weight, bias=None, dtype=torch.float32):
    layer = QuantizedLinear(packed(copy.deepcopy(weight), bias)).eval()
    layer.dense_dtype = dtype
    prepare(layer)
    return layer


def converted(weight, bias=None, dtype=torch.float32):
    layer = prepared(weight, bias, dtype)
    check(layer, weight, bias=bias)
    assert isinstance(layer.packed_weight().layout, LAYOUTS[dtype])
    return layer


def error_of(layer, weight, rows=(1, 1), dtype=torch.float32, bias=None):
    x = torch.randn(*rows, len(weight.dense)).to(dtype)
    out = layer(x)
    assert out.dtype == dtype
    return relative_error(out, x.double() @ weight.dense + (0 if bias is None else bias))


def check(layer, weight, rows=(1, 1), dtype=None, bias=None):
    dtype = dtype or layer.dense_dtype
    assert error_of(layer, weight, rows, dtype, bias) < ROUNDING[dtype]


def assert_same_state(layer, other):
    state, expected = layer.state_dict(), other.state_dict()
    assert list(state) == list(expected)
    assert all(state[name].dtype == t.dtype and torch.equal(state[name], t) for name, t in expected.items())


@needs_operator
@both_operators
@pytest.mark.parametrize("case", WEIGHTS)
def test_no_input_is_rounded_more_than_its_dtype(case, dtype, monkeypatch):
    for module in (cpu.bags, cpu.int4):
        monkeypatch.setattr(module, "_WEIGHTS_PER_BLOCK", 1 << 15)
    weight, bias = weight_of(case), torch.randn(192)
    layer = converted(weight, bias, dtype)
    for rows in [(1, 1), (1, 1), (), (2, 2), (3, 5), (50,), (300,)]:
        for given in ROUNDING:
            check(layer, weight, rows, given, bias)
    with torch.autocast("cpu"):
        for rows in (1, 300):
            check(layer, weight, (rows,), bias=bias)
    assert error_of(layer, weight, dtype=torch.float64, bias=bias) < 1e-12
    assert layer(torch.empty(0, layer.in_features, dtype=dtype)).shape == (0, 192)
    with pytest.raises(ValueError, match="the input has shape"):
        layer(torch.randn(1, 100).to(dtype))
    assert relative_error(layer.packed_weight().dequantize(torch.float32), weight.dense) < 1e-7
    assert_same_state(layer, prepared(weight, bias))


@needs_operator
def test_a_long_prompt_on_a_cpu_without_instructions_for_bfloat16(monkeypatch):
    monkeypatch.setattr(cpu.int4, "cpu_multiplies_bfloat16", lambda: False)
    weight = weight_of("act-order")
    check(converted(weight, dtype=torch.bfloat16), weight, (200,))


@needs_operator
def test_the_layout_follows_the_models_dtype_and_changes_only_at_a_call():
    weight = weight_of("odd-group")
    layer = prepared(weight)
    assert layer.packed_weight().layout == layer.layout
    old = weakref.ref(layer.packed_weight().codes)
    with torch.inference_mode():
        x = torch.randn(1, 384)
        assert torch.equal(layer(x), layer(x))
    assert old() is None and not layer.packed_weight().codes.is_inference()
    for dtype, layout in LAYOUTS.items():
        check(layer.to(dtype), weight)
        assert isinstance(layer.packed_weight().layout, layout)


@needs_operator
@both_operators
@pytest.mark.parametrize("case", ["awq", "act-order"])
def test_training_and_tracing(case, dtype):
    torch.compiler.reset()  # earlier tests count towards its limit on recompilations
    weight = weight_of(case)
    for layer in (prepared(weight, dtype=dtype), converted(weight, dtype=dtype)):
        x, grad = torch.randn(2, 384, dtype=dtype, requires_grad=True), torch.randn(2, 192, dtype=dtype)
        out = layer(x)
        out.backward(grad)
        assert_product(out, x, weight)
        assert relative_error(x.grad, grad.double() @ weight.dense.T) < ROUNDING[dtype]
    check(torch.compile(layer, backend="aot_eager", fullgraph=True), weight)


@needs_operator
@both_operators
@pytest.mark.parametrize("case", ["awq", "gptq", "act-order"])
def test_it_follows_changes(case, dtype, device, patches):
    weight, other = weight_of(case), weight_of(case)
    layer = converted(weight, dtype=dtype)
    layer.scales.data.mul_(2)
    check(layer, weight._replace(dense=2 * weight.dense))
    layer.load_state_dict(prepared(other).state_dict())
    check(layer, other)

    assert converted(weight).to("meta").qweight.shape == weight.qweight.shape
    x = torch.randn(1, 384, device=device).half()
    assert relative_error(converted(weight).to(device)(x).cpu(), x.cpu().double() @ weight.dense) < TOLERANCE[x.dtype]
    sharded = converted(weight)
    hand_to_fsdp(sharded)
    assert error_of(sharded, weight) < 2e-6 and torch.equal(sharded.qweight, weight.qweight)

    patches(COMPAT_PATCHES_KERNELS="torch")
    assert error_of(layer, other) < 2e-6 and layer.packed_weight().layout == layer.layout


@needs_operator
@both_operators
def test_threads_may_share_the_first_call(dtype):
    weight = weight_of("act-order")
    with ThreadPoolExecutor(4) as pool:
        for layer in [prepared(weight, dtype=dtype) for _ in range(5)]:
            list(pool.map(check, [layer] * 4, [weight] * 4))


ON_ANOTHER_CPU = """
import pickle, sys, torch
layer, x, exact = pickle.load(open(sys.argv[1], "rb"))
print(float((layer(x) - exact).norm() / exact.norm()), layer.packed_weight().codes.shape[-1])
"""


@pytest.mark.slow
@needs_operator
def test_a_pickle_runs_on_another_cpu(tmp_path, monkeypatch):
    weight, x = weight_of("act-order"), torch.randn(1, 384).bfloat16()
    layer = converted(weight, dtype=x.dtype)
    (tmp_path / "layer").write_bytes(pickle.dumps((layer, x, x.double() @ weight.dense)))
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    error, bytes_per_block = run_python("-c", ON_ANOTHER_CPU, tmp_path / "layer").stdout.split()
    assert float(error) < ROUNDING[x.dtype] and bytes_per_block == "16"


@both_operators
@pytest.mark.parametrize("fault", [lambda out: out.roll(1, -1), lambda out: torch.no_such_operator])
def test_an_operator_that_is_missing_or_reads_another_layout_is_not_used(fault, dtype, monkeypatch):
    for module, name in ((cpu.int4, "int4_product"), (cpu.bags, "_bags")):
        operator = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, operator=operator: fault(operator(*args)))
    monkeypatch.setattr(cpu, "has_operator", cpu.has_operator.__wrapped__)
    weight = weight_of("awq")
    check(layer := prepared(weight, dtype=dtype), weight)
    assert layer.packed_weight().layout == layer.layout


@pytest.mark.parametrize(
    "sizes", [("awq", 512, 200, 128), ("gptq", 512, 192, 16), ("gptq", 512, 192, 128, 8), ("awq", 256, 256, 128)]
)
@both_operators
def test_layers_that_do_not_suit_an_operator(sizes, dtype):
    weight = random_weight(*sizes)
    check(prepared(weight, dtype=dtype), weight)


@needs_operator
@pytest.mark.parametrize(("form", "family"), [("compressed-tensors", "llama"), ("act-order", "mixtral")])
def test_a_loaded_model(form, family, tmp_path, monkeypatch, patches):
    monkeypatch.setattr(cpu, "_LARGEST_LEFT_ALONE", 0)
    twins = write_twins(tmp_path, form, family)
    model = twins.packed(device_map="cpu")
    before, buffers, exact = copy.deepcopy(model), list(model.buffers()), logits(twins.dense().cpu())
    assert relative_error(logits(model), exact) < 1e-5
    layers = [layer for path, layer in model.named_modules() if path.endswith("o_proj")]
    assert all(isinstance(layer.packed_weight().layout, CpuRows) for layer in layers)
    assert all(old is new for old, new in zip(buffers, model.buffers()))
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
