"""A packed layer's tensors in torch.distributed. One process will do here, and tests/training has two."""

import importlib

import pytest
import torch
import torch.distributed as dist

from .cases import few_cases
from .stored import assert_holds


@pytest.fixture(scope="module")
def one_process():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@few_cases
def test_a_broadcast_into_it(case, one_process):
    """One process receives nothing, so this shows only that the tensors pass."""
    layer = case.layer()
    addresses = [tensor.data_ptr() for tensor in layer.packed_weight().tensors.values() if tensor.dim() == 2]
    for tensor in layer.buffers():
        dist.broadcast(tensor, 0)
    case.check(layer)
    assert addresses == [tensor.data_ptr() for tensor in layer.packed_weight().tensors.values() if tensor.dim() == 2]


@few_cases
def test_in_the_list_of_a_collective(case, one_process, patches):
    importlib.import_module("transformers.modeling_utils")
    received = {name: torch.empty_like(tensor) for name, tensor in case.stored.tensors.items()}
    for name, tensor in case.layer().cpu().named_buffers():
        dist.scatter(received[name], [tensor])
    assert_holds(received, case.stored.tensors)
    for receive in (dist.gather, lambda sent, into: dist.all_gather(into, sent)):
        layer, case.stored = case.layer().cpu(), case.make()
        for name, tensor in layer.named_buffers():
            receive(case.stored.tensors[name], [tensor])
        case.check(layer.to(case.device))
