"""A step that is too long to gain from a graph. It keeps the model's shadow, and runs that on the fused kernels."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..graphs import capture
from ..graphs.code import ReachableCode
from ..graphs.guard import Uncapturable
from ..graphs.pool import MemoryPool
from ..kernels.device import GpuInfo, gpu_info
from .batch import Batch
from .frontend import Frontend
from .kv_cache import KVCache
from .status import Options
from .step import Launch, Step, for_a_graph
from .tracing import Tracer


class DirectStep(Step):
    """For any number of sequences and tokens. The same code is vouched for as in a graph, since fusing skips some."""

    _tracer: Tracer | None = None
    _first: tuple[Batch, Tensor] | None = None  # the batch that it was made for, which need not run again
    _follows_scales = False  # a later, longer prompt may run PEFT's own code

    def __del__(self) -> None:
        if self._tracer is not None:
            self._tracer.__exit__()

    def capture(
        self,
        model: nn.Module,
        frontend: Frontend,
        options: Options,
        code: ReachableCode,
        pool: MemoryPool,
        batch: Batch,
        cache: KVCache,
    ) -> None:
        dtype, gpu = next(iter(cache.layers.values())).keys.dtype, gpu_info(self._devices[0])
        is_faster = isinstance(gpu, GpuInfo) and gpu.capability >= (8, 0) and dtype is not torch.float32
        if not (options.fuse and is_faster and len(self._devices) == 1):
            raise Uncapturable("a long prompt gains from our kernels only in 16 bits, on one GPU from Ampere on")
        self.max_length = frontend.max_length(model)
        self._load(batch, cache, has_states=False)
        tracer = self._tracer = Tracer(frontend, options, self._tables, has_any_width=True)
        with capture.exclusive(), for_a_graph():
            logits = tracer.run(model, batch.with_tensors(self._inputs), cache, self._recurrence, None)
            if not (tracer.fusion and tracer.fusion.counts["attention layers"]):
                raise Uncapturable("its attention layers are not fused, so a long prompt has little to gain")
            self._check(logits, tracer.routing.choices, model, frontend, batch, cache)
            self._take_notes(model, frontend, code, tracer)
        self.may_be_discarded = False  # it runs Python, which may have been replaced
        tracer.forget_step()
        self._first, self._inputs = (batch, logits), {}

    def launch(self, batch: Batch, cache: KVCache, has_states: bool = False) -> Launch:
        assert self._tracer is not None
        first, self._first = self._first, None
        if first is not None and first[0] is batch:
            return Launch(first[1], lambda: None)
        self._allocate(batch, cache)
        self._load(batch, cache, has_states=False)
        (table,), inputs, self._inputs = self._tables.values(), self._inputs, {}
        with capture.exclusive(), for_a_graph():
            logits: Tensor = self._tracer.run_unwatched(batch.with_tensors(inputs), cache, self._recurrence, table)
        return Launch(logits, lambda: None)

    def unload(self) -> None:
        super().unload()
        if self._tracer is not None and self._first is None:  # the next launch makes its own
            self._recurrence.release()
            self.nbytes = 0
