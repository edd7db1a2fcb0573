"""bitsandbytes.fast-kernel and bitsandbytes.weight-only-int8, a layer at a time."""

import copy
import gc
import pickle
import weakref

import bitsandbytes as bnb
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from compat_patches.passes.convert import is_packed
from tests.conftest import GPUS

from .layers import (
    DEVICE,
    K,
    N,
    assert_near,
    assert_product,
    dense_weight,
    eight_bits,
    four_bits,
    upstreams_products,
)

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
# The interpreter is quickest for many rows, and keeps no launch to repeat.
ONE_ROW, SOME_ROWS = ((1, 1), (2, 3)) if GPUS else ((1, 200), (2, 100))
LAYERS = {
    "nf4-double": lambda: four_bits(),
    "fp4-bias": lambda: four_bits(quant_type="fp4", compress_statistics=False, bias=True),
    "blocks-of-128-as-bfloat16": lambda: four_bits(blocksize=128, quant_storage=BRAIN),
    "int8-bias": lambda: eight_bits(bias=True),
}
both_kinds = pytest.mark.parametrize("make", [four_bits, eight_bits])


@pytest.fixture(autouse=True)
def patched(patches):
    pass


def inputs(*rows, dtype=HALF):
    return torch.randn(*rows, K, device=DEVICE).to(dtype)


def stored_bytes(layer):
    return {name: tensor.flatten().view(torch.uint8).tolist() for name, tensor in layer.state_dict().items()}


def check_ours(layer, x):
    with upstreams_products() as upstream:
        out = layer(x)
    assert not upstream.called
    assert_product(out, layer, x)
    return out


@pytest.mark.parametrize("kind", LAYERS)
def test_our_kernel_reads_the_tensors_in_place(kind):
    layer = LAYERS[kind]()
    before = stored_bytes(layer)
    for rows in (ONE_ROW, ONE_ROW, (2, 9), (0,)):
        check_ours(layer, inputs(*rows))
    assert stored_bytes(layer) == before
    assert not is_packed(layer), "bitsandbytes and PEFT go on managing it"


@pytest.mark.parametrize(
    ("make", "patch_id"), [(four_bits, "bitsandbytes.fast-kernel"), (eight_bits, "bitsandbytes.weight-only-int8")]
)
def test_upstreams_code_runs_on_request(make, patch_id, patches):
    layer, x = make(), inputs(*ONE_ROW)
    check_ours(layer, x)
    for variables in ({"COMPAT_PATCHES_DISABLE": patch_id}, {"COMPAT_PATCHES_KERNELS": "upstream"}):
        patches(**{"COMPAT_PATCHES_DISABLE": "", **variables})
        with upstreams_products() as upstream:
            layer(x)
        assert upstream.called


@pytest.mark.parametrize(
    ("given", "compute", "used"),
    [(HALF, SINGLE, HALF), (HALF, None, HALF), (SINGLE, HALF, HALF), (SINGLE, SINGLE, None), (SINGLE, None, None)],
)
def test_the_result_has_the_inputs_dtype(given, compute, used):
    layer, x = four_bits(compute_dtype=compute, bias=True), inputs(*SOME_ROWS, dtype=given)
    layer.compute_type_is_set = compute is not None  # bitsandbytes 0.46 would take the first input's dtype
    with upstreams_products() as upstream:
        out = layer(x)
    assert upstream.called == (used is None)
    assert_product(out, layer, x)
    assert used is None or torch.equal(out, out.to(used).to(given))


def test_upstream_keeps_what_triton_would_not_run(patches):
    patches(COMPAT_PATCHES_KERNELS="torch")
    layer, x = four_bits(), inputs(*SOME_ROWS)
    with upstreams_products() as upstream:
        assert_product(layer(x), layer, x)
        assert_product(layer(x.requires_grad_()), layer, x)
    assert upstream.call_count == 2


def test_blocks_that_cross_rows():
    layer, x = four_bits(inputs=96), torch.randn(*SOME_ROWS, 96, device=DEVICE).half()
    assert_product(layer(x), layer, x)


def _scale_absmax(layer):
    state = layer.weight.quant_state.state2
    state.absmax = state.absmax * 2


def _write_offset(layer):
    layer.weight.quant_state.offset += 0.1


def _swap_state(layer):
    layer.weight.quant_state = four_bits(blocksize=128).weight.quant_state


def _swap_scales(layer):
    layer.state.SCB = layer.state.SCB * 2


def _move(layer):
    layer.cpu().to(DEVICE)
    layer.weight.data = layer.weight.data.flip(0)


CHANGES = {
    "absmax": (four_bits, _scale_absmax),
    "offset": (four_bits, _write_offset),
    "state": (four_bits, _swap_state),
    "move": (four_bits, _move),
    "weight": (four_bits, lambda layer: setattr(layer, "weight", four_bits().weight)),
    "int8-weight": (eight_bits, lambda layer: setattr(layer, "weight", eight_bits().weight)),
    "int8-scales": (eight_bits, _swap_scales),
}


@pytest.mark.parametrize("case", CHANGES)
def test_the_next_call_notices_a_change(case):
    (make, change), x = CHANGES[case], inputs(*ONE_ROW)
    layer = make()
    before = check_ours(layer, x)
    change(layer)
    assert not torch.equal(check_ours(layer, x), before)


def test_a_replaced_weight_is_freed_at_once():
    layer = four_bits()
    check_ours(layer, inputs(*ONE_ROW))
    old = [weakref.ref(layer.weight), weakref.ref(layer.weight.quant_state.absmax)]
    gc.disable()
    try:
        layer.weight, layer.quant_state = four_bits().weight, None
        assert [each() for each in old] == [None, None]
    finally:
        gc.enable()


@both_kinds
def test_a_copy_runs_on_its_own_tensors(make):
    layer, x = make(), inputs(*ONE_ROW)
    out = check_ours(layer, x)
    duplicates = [copy.deepcopy(layer), *([pickle.loads(pickle.dumps(layer))] if make is four_bits else [])]
    layer.weight.data.zero_()
    assert all(torch.equal(duplicate(x), out) for duplicate in duplicates)


@both_kinds
@pytest.mark.parametrize("trains_bias", [False, True])
def test_gradients(make, trains_bias):
    layer, x, grad = (
        make(bias=True),
        inputs(*SOME_ROWS).requires_grad_(),
        torch.randn(*SOME_ROWS, N, device=DEVICE).half(),
    )
    layer.bias.requires_grad_(trains_bias)
    check_ours(layer, x).backward(grad)
    assert_near(x.grad, grad.double() @ dense_weight(layer))
    if trains_bias:
        assert_near(layer.bias.grad, grad.double().sum((0, 1)))


def test_a_bias_that_is_thawed_after_decoding_gets_its_gradient():
    layer, x = four_bits(bias=True), inputs(*ONE_ROW)
    layer(x)
    layer.bias.requires_grad_()
    with torch.no_grad():
        layer(x)
    layer(x).sum().backward()
    assert (layer.bias.grad == x.shape[1]).all()


def test_a_view_of_flat_storage_that_is_freed_between_the_passes():
    """As FSDP does it. The view has no `quant_state`, and checkpointing runs the layer once more."""
    layer, x = four_bits(quant_storage=HALF), inputs(*SOME_ROWS).requires_grad_()
    dense, codes = dense_weight(layer), layer.weight.data.clone()
    flat = torch.cat([codes.flatten(), codes.flatten()])
    layer.weight = nn.Parameter(flat[len(codes) :].view(-1, 1), requires_grad=False)
    with upstreams_products() as upstream:
        out = checkpoint(lambda x: layer(x).square(), x, use_reentrant=False)
        size = flat.untyped_storage().size()
        flat.untyped_storage().resize_(0)
        flat.untyped_storage().resize_(size)
        flat.data[len(codes) :] = codes.flatten()
        out.sum().backward()
    assert not upstream.called and isinstance(layer.weight, bnb.nn.Params4bit)
    assert_near(x.grad, 2 * x.double() @ dense.T @ dense)


@both_kinds
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_makes_one_graph_with_our_operator(make, dynamic):
    torch._dynamo.reset()
    layer, x, graphs = make(), inputs(*SOME_ROWS), []
    out = check_ours(layer, x)
    is_whole = make is eight_bits or torch.__version__ >= "2.8"  # else bitsandbytes' code runs, with its graph breaks

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    assert_near(torch.compile(layer, backend=backend, fullgraph=is_whole, dynamic=dynamic)(x), out)
    assert not is_whole or "compat_patches.matmul" in graphs[0]
