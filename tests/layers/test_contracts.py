"""A packed layer is an ordinary module to its caller, in whichever form its kernel holds the weight."""

import copy
import ctypes
import gc
import io
import linecache
import pickle
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.func import functional_call

from compat_patches.formats.form import AS_STORED
from compat_patches.kernels import cpu
from compat_patches.layers.linear import QuantizedLinear, pack_in_place
from compat_patches.layers.snapshot import Snapshot, tensor_slots
from compat_patches.passes.prepare import prepare
from compat_patches.passes.shard import hand_to_fsdp
from tests.kernels.calls import packed
from tests.oracle import TOLERANCE, random_weight, relative_error
from tests.patches.layers import gptq_layer

from .stored import KINDS, K, N, assert_holds

PLACES = {"triton": torch.float16, "cpu-float32": torch.float32, "cpu-bfloat16": torch.bfloat16}
ON_TRITON = ("act-order", "compressed-tensors", "compressed-tensors-act-order", "hqq")  # the interpreter is slow
CASES = [(kind, place) for kind in KINDS for place in PLACES if place != "triton" or kind in ON_TRITON]


class Case:
    def __init__(self, kind, device, dtype):
        self.make, self.device, self.dtype = KINDS[kind], device, dtype
        self.stored, self.x = self.make(), torch.randn(1, 1, K, device=device).to(dtype)

    def layer(self, is_called=True, stored=None):
        layer = (stored or self.stored).layer(self.device, self.dtype)
        if is_called:
            self.check(layer, stored)
        return layer

    def check(self, run, stored=None):
        want = self.x.cpu().double() @ (stored or self.stored).dense
        assert relative_error(run(self.x).cpu(), want) < TOLERANCE[self.dtype]

    def on_device(self, stored):
        return {name: tensor.to(self.device, copy=True) for name, tensor in stored.tensors.items()}


@pytest.fixture(params=CASES, ids="-".join)
def case(request, device, monkeypatch):
    kind, place = request.param
    if place == "triton":
        request.getfixturevalue("as_on_a_gpu")
    else:
        request.getfixturevalue("without_the_interpreter")
        monkeypatch.setattr(cpu, "_LARGEST_LEFT_ALONE", 0)
    return Case(kind, device if place == "triton" else "cpu", PLACES[place])


few_cases = pytest.mark.parametrize(
    "case",
    [("compressed-tensors-act-order", "triton"), ("awq", "cpu-float32"), ("hqq", "cpu-bfloat16")],
    indirect=True,
    ids="-".join,
)


def form_of(layer):
    return layer.packed_weight().layout


@pytest.fixture(scope="module")
def one_process():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_call_changes_nothing_that_a_caller_can_see(case):
    layer = case.layer(is_called=False)
    buffers, state = dict(layer.named_buffers()), layer.state_dict()
    for _ in range(2):
        for tensors in (buffers, state, layer.state_dict()):
            assert_holds(tensors, case.stored.tensors)
        assert all(tensor.is_contiguous() and tensor is layer.get_buffer(name) for name, tensor in buffers.items())
        case.check(layer)
    assert form_of(layer) == form_of(case.layer())  # though all the tensors are referred to


@few_cases
def test_the_kernels_have_their_form_and_hold_it_once(case):
    layer = case.layer(is_called=False)
    stored = weakref.ref(layer.codes.held)
    case.check(layer)
    assert form_of(layer).reorders and layer.codes.cell.held.form != AS_STORED
    assert stored() is None or stored() is layer.codes.held
    gc.collect()  # Triton's interpreter leaves cycles
    gc.disable()
    try:
        memory = [weakref.ref(tensor.untyped_storage()) for tensor in layer.packed_weight().tensors.values()]
        del layer
        assert not any(each() is not None for each in memory)
    finally:
        gc.enable()


def in_halves(target, source):
    for part, values in zip(target.view(-1).chunk(2), source.view(-1).chunk(2)):
        part[:] = values


def by_numpy(target, source):
    if target.is_cpu:
        target.numpy()[...] = source.numpy()
    else:
        torch.from_dlpack(target).copy_(source)


def by_address(target, source):
    if target.is_cpu:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        target.untyped_storage().copy_(source.untyped_storage())


WRITES = {
    "copy_": torch.Tensor.copy_,
    ".data": lambda target, source: target.data.copy_(source),
    "new .data": lambda target, source: setattr(target, "data", source),
    "views": in_halves,
    "bytes": lambda target, source: target.reshape(-1).view(torch.uint8).copy_(source.view(-1).view(torch.uint8)),
    "out=": lambda target, source: torch.add(source, 0, out=target),
    "foreach": lambda target, source: torch._foreach_add_([target.zero_()], [source]),
    "inference mode": torch.inference_mode()(lambda target, source: target.reshape(-1).copy_(source.flatten())),
    "numpy": by_numpy,
    "address": by_address,
}


def test_every_kind_of_write_reaches_the_layer(case):
    layer = case.layer(is_called=False)
    early, form = layer.state_dict(), None
    for name, write in {"before the first call": None, **WRITES}.items():
        case.check(layer, case.stored)
        case.stored, form = case.make(), form or form_of(layer)
        for key, source in case.on_device(case.stored).items():
            write(layer.get_buffer(key), source) if write else early[key].copy_(source)
        del source
        assert_holds(layer.state_dict(), case.stored.tensors)
        case.check(layer)
        assert name == "address" or form_of(layer) == form, name


def test_every_way_to_load_reaches_the_layer(case, tmp_path):
    def by_dcp(tensors):
        dcp.save(tensors, checkpoint_id=tmp_path)
        dcp.load(layer.state_dict(), checkpoint_id=tmp_path)

    def from_a_layer(tensors, **options):
        layer.load_state_dict(case.layer(stored=case.stored).state_dict(), **options)

    layer = case.layer()
    form = form_of(layer)
    for load in (
        by_dcp,
        layer.load_state_dict,
        torch.inference_mode()(layer.load_state_dict),
        lambda tensors: layer.load_state_dict(tensors, assign=True),
        from_a_layer,
        lambda tensors: from_a_layer(tensors, assign=True),
        lambda tensors: [setattr(layer, *pair) for pair in tensors.items()],
    ):
        case.stored = case.make()
        load(case.on_device(case.stored))
        case.check(layer)
        assert_holds(layer.state_dict(), case.stored.tensors)
        assert form_of(layer) == form
    assert layer.load_state_dict({}, strict=False).missing_keys == list(layer.state_dict())


def test_tensors_that_the_caller_keeps_stay_the_layers(case):
    layer, given = case.layer(), case.on_device(case.stored)
    layer.load_state_dict(given, assign=True)
    views = {name: tensor.view(-1) for name, tensor in given.items()}
    for kept in (given, views):
        case.check(layer)
        case.stored = case.make()
        for name, tensor in case.stored.tensors.items():
            kept[name].copy_(tensor.view(kept[name].shape))
        case.check(layer)
        kept.clear()
    gc.collect()  # Triton's interpreter leaves cycles
    layer(case.x.repeat(1, 2, 1))
    assert form_of(layer) == form_of(case.layer())


@pytest.mark.parametrize("is_called", [False, True])
def test_functional_call(case, is_called):
    layer, other = case.layer(is_called), case.make()
    case.check(lambda x: functional_call(layer, case.on_device(other), x), other)
    case.check(lambda x: functional_call(layer, dict(layer.named_buffers()), x))
    case.check(layer)
    assert_holds(dict(layer.named_buffers()), case.stored.tensors)


@pytest.mark.parametrize("is_called", [False, True])
def test_saving_and_copying(case, is_called, tmp_path):
    layer, file = case.layer(is_called), io.BytesIO()
    save_file(layer.state_dict(), tmp_path / "file")
    torch.save(layer.state_dict(), file)
    for tensors in (load_file(tmp_path / "file"), torch.load(io.BytesIO(file.getvalue()), weights_only=True)):
        assert_holds(tensors, case.stored.tensors)
        assert {type(tensor) for tensor in tensors.values()} == {torch.Tensor}
    case.check(layer)
    copies, form = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))], form_of(layer)
    for tensor in layer.buffers():
        tensor.zero_()
    for each in copies:
        case.check(each)
        assert form_of(each) == form


@few_cases
@pytest.mark.skipif(torch.__version__ < "2.9", reason="it needs a process group before")
def test_saving_in_the_background(case, tmp_path):
    dcp.async_save(case.layer().state_dict(), checkpoint_id=tmp_path, no_dist=True).result()
    dcp.load(tensors := case.make().tensors, checkpoint_id=tmp_path)
    assert_holds(tensors, case.stored.tensors)


def test_casting_and_moving(case):
    layer = case.layer().float().to("cpu").to(case.device)
    floats = {name: t.float() if t.is_floating_point() else t for name, t in case.stored.tensors.items()}
    assert_holds(layer.state_dict(), floats)
    case.check(layer.half())
    assert_holds(layer.state_dict(), case.stored.tensors)
    layer.to("meta").to_empty(device=case.device).load_state_dict(case.stored.tensors)
    case.check(layer)


@few_cases
def test_offloading_fsdp_and_shared_memory(case, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    for offload in (
        accelerate.cpu_offload,
        lambda model, *args, **kwargs: accelerate.disk_offload(model, tmp_path, *args, **kwargs),
    ):
        model = offload(nn.Sequential(case.layer()), torch.device(case.device), offload_buffers=True)
        case.check(model)
        case.check(model)
        assert all(tensor.is_meta for tensor in model.buffers())
    hand_to_fsdp(layer := case.layer())
    case.check(layer)
    assert_holds(layer.state_dict(), case.stored.tensors)
    case.check(layer := case.layer().share_memory())
    assert all(tensor.is_shared() for tensor in layer.buffers())


@few_cases
@pytest.mark.parametrize("is_called", [False, True])
def test_torch_compile(case, is_called):
    torch._dynamo.reset()
    layer = case.layer(is_called)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    case.check(compiled)
    case.stored = case.make()
    for name, tensor in case.stored.tensors.items():
        layer.get_buffer(name).data.copy_(tensor)
    for run in (compiled, layer, compiled, torch.fx.symbolic_trace(nn.Sequential(layer))):
        case.check(run)
    assert form_of(layer).reorders or not is_called
    layer.codes.data_ptr()
    case.check(compiled)


@few_cases
def test_a_broadcast_into_it(case, one_process, monkeypatch):
    """One process receives nothing, so this shows only that the tensors pass. tests/training has two."""
    layer = case.layer()
    addresses = [tensor.data_ptr() for tensor in layer.packed_weight().tensors.values() if tensor.dim() == 2]
    for tensor in layer.buffers():
        dist.broadcast(tensor, 0)
    case.check(layer)
    assert addresses == [tensor.data_ptr() for tensor in layer.packed_weight().tensors.values() if tensor.dim() == 2]


@few_cases
def test_ctrl_c_at_any_line_of_a_conversion_loses_nothing(case):
    """After each interrupt the layer is used on, so the conversions start from every state that one can leave."""

    def interrupt_at(line):
        def trace(frame, event, argument):
            nonlocal line
            if not frame.f_code.co_filename.endswith(("held.py", "holder.py")):
                return None
            if event == "line" and (line := line - 1) < 0 and "with " not in source_of(frame):
                raise KeyboardInterrupt
            return trace

        return trace

    def source_of(frame):
        """A signal cannot come between a block's end and the release of its lock, but a tracer can."""
        return linecache.getline(frame.f_code.co_filename, frame.f_lineno)

    for line in range(10_000):
        layer = QuantizedLinear.of_stored(case.stored.storage, case.on_device(case.stored))
        layer.dense_dtype, layer.may_sort, before = case.dtype, True, sys.gettrace()
        sys.settrace(interrupt_at(line))
        try:
            layer.settle(is_called=True)
            layer.codes.lend()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        assert_holds(layer.state_dict(), case.stored.tensors)
    assert line > 50
    case.check(layer)


def test_what_cannot_be_written_raises(device):
    layer = (stored := KINDS["compressed-tensors-int8-zeros"]()).layer(device)
    with pytest.raises(ValueError, match="Nothing was written"):
        layer.weight_zero_point.fill_(100)
    for change in (lambda t: t.t_(), lambda t: t.resize_(1), lambda t: t.set_(t.clone())):
        with pytest.raises(RuntimeError, match="in place"):
            change(layer.weight_packed)
    with pytest.raises(ValueError, match=r"weight_shape is \[1, 2\]"):
        layer.load_state_dict({"weight_shape": torch.tensor([1, 2])}, strict=False)
    assert_holds(layer.state_dict(), stored.tensors)
    layer.weight_scale = layer.weight_scale[:1].clone()
    with pytest.raises(ValueError, match="weight_scale has shape"):
        layer(torch.randn(1, K, device=device).half())


def test_layers_share_no_tensor_that_a_caller_can_write(device):
    first, second = (Case("compressed-tensors", device, torch.float16) for _ in range(2))
    spoilt, other = first.layer(), second.layer()
    for tensor in spoilt.buffers():
        tensor.zero_()
    second.check(other)


def test_a_router(device):
    stored, other, router = KINDS["hqq"](), KINDS["hqq"](), nn.Embedding(N, K)
    pack_in_place(router, stored.storage, {name: t.to(device, copy=True) for name, t in stored.tensors.items()})
    prepare(router)
    assert_holds(dict(router.named_buffers()), stored.tensors)
    for name, tensor in router.state_dict().items():
        tensor.copy_(other.tensors[name])
    for each in (router, copy.deepcopy(router), pickle.loads(pickle.dumps(router))):
        assert relative_error(each.weight.T.cpu(), other.dense) < TOLERANCE[torch.float16]


def our_gptq_layer(k, n, **options):
    weight = random_weight("gptq", k, n, 64, **options)
    layer = QuantizedLinear(packed(copy.deepcopy(weight)))
    prepare(layer)
    return layer, weight


@pytest.mark.parametrize("watched_as_on_a_gpu", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("build", [our_gptq_layer, gptq_layer])
def test_a_g_idx_that_is_written_behind_torchs_back(build, mode, watched_as_on_a_gpu, patches, device, request):
    if watched_as_on_a_gpu:
        request.getfixturevalue("as_on_a_gpu")
    with mode():
        layer, x = build(128, 128, device=device)[0], torch.randn(1, 128, device=device).half()
        aliases = [tensor.data for tensor in (layer.qweight, layer.scales, layer.qzeros, layer.g_idx)]
        for act_order in (True, True, False):
            layer(x)
            weight = build(128, 128, device=device, act_order=act_order)[1]
            for alias, values in zip(aliases, weight[1:5]):
                alias.copy_(values)
            assert relative_error(layer(x), x.double() @ weight.dense) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("build", [our_gptq_layer, gptq_layer])
def test_a_call_reads_nothing_back_from_the_gpu(build, act_order, as_on_a_gpu, patches, device, monkeypatch):
    layer = build(128, 128, device=device, act_order=act_order)[0]
    inputs = [torch.randn(1, rows, 128, device=device).half() for rows in (1, 1, 2)]
    layer(inputs[0])
    snapshot = Snapshot([layer], tensor_slots(layer))
    layer.g_idx.data_ptr()  # which may have been a write, and was none
    assert snapshot.is_current()
    monkeypatch.setattr(ctypes, "string_at", lambda *_: pytest.fail("g_idx was read"))
    for x in inputs:
        layer(x)
    assert snapshot.is_current()


@pytest.mark.parametrize("watched_as_on_a_gpu", [False, True])
def test_a_bias_of_zeros_counts_once_it_is_written(watched_as_on_a_gpu, device, request):
    if watched_as_on_a_gpu:
        request.getfixturevalue("as_on_a_gpu")
    weight, x = random_weight("gptq", K, N, 32, device=device), torch.randn(1, K, device=device).half()
    layer = QuantizedLinear(packed(weight, torch.zeros(N).to(x)), bias_is_zero=True)
    layer(x)
    assert layer.packed_weight().bias is None
    layer.state_dict()["bias"].data.add_(1)
    assert relative_error(layer(x), x.double() @ weight.dense + 1) < TOLERANCE[x.dtype] and not layer.bias_is_zero


def test_a_snapshot_outlasts_a_write_but_no_change_of_order_or_form(as_on_a_gpu, device):
    """A CUDA graph reads addresses, which stay."""
    case = Case("compressed-tensors-act-order", device, torch.float16)
    layer = case.layer()

    def addresses():
        return [tensor.data_ptr() for name, tensor in layer.packed_weight().tensors.items() if name != "g_idx"]

    gc.collect()  # Triton's interpreter leaves cycles
    before = addresses()
    for change, is_seen in (
        (lambda: layer.weight_packed.bitwise_not_(), False),
        (lambda: layer.load_state_dict(copy.deepcopy(layer.state_dict())), False),
        (lambda: layer.to(device), False),
        (lambda: layer.weight_g_idx.data.copy_(layer.weight_g_idx.flip(0)), True),
        (lambda: layer.load_state_dict(case.make().tensors), True),
        (lambda: layer.weight_packed.lend(), True),
    ):
        snapshot = Snapshot([layer], tensor_slots(layer))
        change()
        assert snapshot.is_current() != is_seen
        assert addresses() == before


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ON_TRITON)
def test_a_cuda_graph_follows_writes_and_no_call_waits_for_the_gpu(kind):
    case, graph = Case(kind, "cuda", torch.float16), torch.cuda.CUDAGraph()
    layer = case.layer()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for rows in (1, 1, 20):
            layer(case.x.repeat(1, rows, 1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        out = layer(case.x)
    layer.load_state_dict((other := case.make()).tensors)
    graph.replay()
    case.check(lambda x: out, other)
