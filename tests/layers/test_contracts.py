"""A packed layer is an ordinary module to its caller, in whichever form its kernel holds the weight."""

import copy
import gc
import io
import pickle
import sys
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.func import functional_call

from compat_patches.formats.form import AS_STORED
from compat_patches.layers.held import lock
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.passes.shard import hand_to_fsdp

from .cases import few_cases, form_of
from .stored import assert_holds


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


@pytest.mark.slow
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
def test_ctrl_c_at_any_line_of_a_conversion_loses_nothing(case):
    """After each interrupt the layer is used on, so the conversions start from every state that one can leave."""

    def interrupt_at(line):
        def trace(frame, event, argument):
            nonlocal line
            if not frame.f_code.co_filename.endswith(("held.py", "holder.py")):
                return None
            if event == "line" and (line := line - 1) < 0:
                raise KeyboardInterrupt
            return trace

        return trace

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
        while lock._is_owned():  # a tracer also stops just before a `with` ends, where no signal can come
            lock.release()
    assert line > 50
    case.check(layer)
