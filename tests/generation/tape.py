"""Stands in for CUDA graphs on the CPU. Like a graph, it repeats operations on the same memory, and runs no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from compat_patches.kernels.reference import ReferenceKernel


class Tape(TorchDispatchMode):
    """Has the interface of `Recorder`."""

    def __init__(self, devices, pool):
        super().__init__()
        self.actions = []

    def finish(self, results):
        with _disable_current_modes():
            return TapeRecording(self.actions), [result.clone() for result in results]

    def move_to(self, device):
        pass

    def eagerly(self, compute):
        return self.record(lambda: tuple(result.clone() for result in compute()))

    def record(self, call):
        with _disable_current_modes():
            results = call()

        def repeat():
            for kept, new in zip(tree_leaves(results), tree_leaves(call())):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

        self.actions.append(repeat)
        return results

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.record(lambda: func(*args, **kwargs or {}))


class TapeRecording:
    """Has the interface of `Recording`. It plays as late as it may, so a result that is read too early is stale."""

    def __init__(self, actions):
        self._actions = actions

    def launch(self, copy_out):
        return lambda: [action() for action in (*self._actions, copy_out)]


def as_one_launch(function):
    """A tape repeats the whole call, as a graph repeats a kernel."""

    def launch(*args):
        tape = _get_current_dispatch_mode()
        with torch._C.DisableTorchFunction():
            return tape.record(lambda: function(*args)) if isinstance(tape, Tape) else function(*args)

    return launch


def stand_in_for_graphs(monkeypatch):
    """The matmul kernels have tests of their own and take the interpreter seconds, so plain torch does their work."""
    from compat_patches.graphs import capture
    from compat_patches.graphs.shadow import bare_copy
    from compat_patches.kernels.triton.matmul import linear, merged
    from compat_patches.kernels.triton.runtime import launcher
    from compat_patches.layers.moe import ExpertsBinding

    def product(x, weight):
        return ReferenceKernel(x.dtype).matmul(x, weight)

    def run_experts(experts, x, topk_ids, topk_weights):
        rows = [[experts[number](row[None]) for number in chosen] for row, chosen in zip(x, topk_ids.tolist())]
        return (torch.stack([torch.cat(row) for row in rows]) * topk_weights[..., None]).sum(1).to(x.dtype)

    def remembering(kind):
        """The class keeps what it was made from, in place of a table of addresses."""
        init = kind.__init__
        monkeypatch.setattr(kind, "__init__", lambda self, *args: init(self, *args) or setattr(self, "of", args[0]))

    def runner(binding, *args, offered=ExpertsBinding.runner):
        return offered(binding, *args) and as_one_launch(lambda *routed: run_experts(binding.of, *routed))

    def put_behind(binding, others, joined=ExpertsBinding.put_behind):
        (shared,) = binding.of  # whose layers are a shadow's, which is emptied after the capture
        shared._modules.update({name: bare_copy(child) for name, child in shared.named_children()})
        binding.of = [*others.of, shared]
        return joined(binding, others)

    remembering(merged.MergedLinear)
    remembering(ExpertsBinding)
    monkeypatch.setattr(capture, "Recorder", Tape)
    monkeypatch.setattr(capture, "obstacle", lambda device: None)
    monkeypatch.setattr(ExpertsBinding, "runner", runner)
    monkeypatch.setattr(ExpertsBinding, "put_behind", put_behind)
    for kind, name, function in (
        (launcher.CompiledKernel, "launch", launcher.CompiledKernel.launch),
        (linear.TritonKernel, "matmul", lambda self, x, weight, *_: product(x, weight)),
        (merged.MergedLinear, "__call__", lambda self, x: torch.cat([product(x, each) for each in self.of], -1)),
    ):
        monkeypatch.setattr(kind, name, as_one_launch(function))
