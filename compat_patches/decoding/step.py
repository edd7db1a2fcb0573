"""One captured step of one model, for one bucket of batch sizes and widths, and for sequences of any length."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..graphs import capture
from ..graphs.code import ReachableCode
from ..graphs.guard import Uncapturable
from ..graphs.model_state import ModelState
from ..graphs.pool import MemoryPool
from ..graphs.shadow import modules_outside_experts
from ..kernels.triton.attention.table import KVTable
from ..kernels.triton.runtime.postponed import postponing
from .agreement import ForcedRouting, OtherRounding, check_logits, without_padding
from .batch import Batch
from .eager import eager_logits
from .frontend import Frontend
from .kv_cache import KVCache
from .recurrence import Recurrence
from .status import Options
from .tracing import Tracer

_SPARE_MASK = 1024  # positions, so that the mask's buffer seldom moves


class Launch(NamedTuple):
    """A replay on its way. The cache is as it was until `Step.commit`."""

    logits: Tensor
    join: capture.Action  # queues the caller's later work behind it


class Step:
    """It holds neither the model nor a cache. One caller uses it at a time, since it has the graph's inputs."""

    _follows_scales = True

    def __init__(self, batch: Batch, cache: KVCache, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._allocate(batch, cache)
        self.unload()

    def _allocate(self, batch: Batch, cache: KVCache) -> None:
        shapes, specs = batch.padded_shapes(), {number: layer.spec for number, layer in cache.layers.items()}
        sequences, devices = shapes["tokens"][0], self._devices
        with torch.inference_mode(False):  # what a graph keeps must be writable outside that mode too
            self._tables = {
                device: KVTable({n: s for n, s in specs.items() if s.device == device}, sequences, cache.page, device)
                for device in devices
            }
            self._inputs = {
                name: torch.zeros(shapes[name], dtype=tensor.dtype, device=devices[0])
                for name, tensor in batch.tensors().items()
            }
            self._recurrence = Recurrence(cache.states(), shapes["tokens"])
        self.nbytes = sum(state.nbytes for state in self._recurrence.states)  # outside the shared pool
        self._layout: tuple[weakref.ref[KVCache], int] | None = None
        self._block_tables: list[Tensor] = []
        self._masks: list[Tensor] = []
        self._shape: object = None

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
        """Raises unless a replay of this batch gives the eager model's logits."""
        self.max_length = frontend.max_length(model)
        self._load(batch, cache, has_states=False)
        padded = batch.with_tensors(self._inputs)
        with capture.exclusive(), for_a_graph(), Tracer(frontend, options, self._tables) as tracer:
            with postponing() as wanted:
                tracer.run(model, padded, cache, self._recurrence, None)
            if wanted:  # they may need others, which cannot be checked during the capture
                tracer.run(model, padded, cache, self._recurrence, None)
            for own, state in zip(self._recurrence.states, cache.states()):
                if own.device not in self._devices and not torch.equal(own, state):
                    raise Uncapturable(f"each step changes a tensor of its cache on {own.device}")
            self._recurrence.load(batch, cache)
            with capture.Recorder(self._devices, pool) as recorder:
                self._logits = tracer.run(model, padded, cache, self._recurrence, recorder)
                self._recording, (logits, *choices) = recorder.finish([self._logits, *tracer.routing.choices])
            self._check(_corner(logits, batch.tokens.shape), choices, model, frontend, batch, cache)
            self._take_notes(model, frontend, code, tracer)  # last, since a first call gives modules attributes

    def launch(self, batch: Batch, cache: KVCache, has_states: bool = False) -> Launch:
        """`has_states` if nobody has touched the cache's recurrent states since this step's last commit."""
        self._load(batch, cache, has_states)
        self._scales.refresh()
        own = _corner(self._logits, batch.tokens.shape)
        logits = own.new_empty(own.shape)
        return Launch(logits, self._recording.launch(lambda: logits.copy_(own)))

    def commit(self, counts: Sequence[int], cache: KVCache) -> None:
        """Call after the launch's `join`."""
        self._recurrence.store(cache)
        cache.advance(counts)

    def unload(self) -> None:
        """The next caller may work on another stream."""
        self._last_use: capture.Action | None = capture.fence(self._devices)

    def _check(
        self, logits: Tensor, choices: list[Tensor], model: nn.Module, frontend: Frontend, batch: Batch, cache: KVCache
    ) -> None:
        def eagerly() -> Tensor:
            with ForcedRouting(choices, self._inputs["tokens"].shape, batch.tokens.shape) if choices else nullcontext():
                return eager_logits(model, frontend, batch, cache, appends=False)

        def rounded_otherwise() -> Tensor:
            with OtherRounding():
                return without_padding(eagerly(), expected, batch.mask, cache.lengths)

        expected = eagerly()
        dtypes = [layer.keys.dtype for layer in cache.layers.values()]
        dtypes += [torch.get_autocast_dtype("cuda")] * torch.is_autocast_enabled()
        coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        assert batch.counts is not None
        logits = without_padding(logits, expected, batch.mask, cache.lengths)
        check_logits(logits, expected, batch.counts, coarsest, rounded_otherwise)

    def _take_notes(self, model: nn.Module, frontend: Frontend, code: ReachableCode, tracer: Tracer) -> None:
        self._read_by_the_graph = tracer.fusion.merged if tracer.fusion else []
        self.fused = tracer.fusion.counts if tracer.fusion else {}
        self.max_length = min([self.max_length, *(rotary.max_length for rotary in tracer.rotaries)])
        stateful = [module for rotary in tracer.rotaries if rotary.runs_eagerly for module in rotary.modules]
        self.may_be_discarded = not stateful  # without a trace
        modules = [module for _, module in modules_outside_experts(model) if module not in stateful]
        self._scales = tracer.scales
        followed = tracer.scales.tables if self._follows_scales and tracer.scales.are_all_live else []
        self.state = ModelState(modules, frontend.configs(modules), code, tracer.guard.tensors_used, followed)

    def _load(self, batch: Batch, cache: KVCache, has_states: bool) -> None:
        counts = batch.counts
        assert counts is not None
        if (longest := max(map(sum, zip(cache.lengths, counts)))) > self.max_length:
            raise Uncapturable(f"a sequence of {longest} tokens exceeds the {self.max_length} that its graph covers")
        cache.reserve(counts)
        if self._last_use:
            self._last_use()
            self._last_use = None
        if self._layout and self._layout[0]() is not cache:  # what the last caller allocated belongs to its stream
            self._masks = []
        self._load_masks(batch.mask)
        if (layout := (weakref.ref(cache), cache.layout_version)) != self._layout:
            self._block_tables = list(map(cache.block_table, self._devices))
            for table, blocks, mask in zip(self._tables.values(), self._block_tables, self._masks or repeat(None)):
                table.point_at(cache.layers, blocks, mask)
            self._layout = layout
        for table in self._tables.values():
            table.set_lengths(cache.lengths, counts, [own[0] if own else 0 for own in cache.blocks])
        is_resized, self._shape = batch.tokens.shape != self._shape, batch.tokens.shape
        for name, tensor in batch.tensors().items():
            _corner(self._inputs[name].zero_() if is_resized else self._inputs[name], tensor.shape).copy_(tensor)
        self._recurrence.load(batch, cache, has_states)

    def _load_masks(self, mask: Tensor | None) -> None:
        """The whole mask at every step, since a caller may edit any of it."""
        if mask is None:
            self._masks, self._layout = [], None if self._masks else self._layout
            return
        if not self._masks or len(mask) != len(self._masks[0]) or mask.shape[1] > self._masks[0].shape[1]:
            shape = (len(mask), mask.shape[1] + _SPARE_MASK)
            with torch.inference_mode(False):
                self._masks = [torch.empty(shape, dtype=torch.bool, device=device) for device in self._devices]
            self._layout = None
        for buffer in self._masks:
            buffer[:, : mask.shape[1]].copy_(mask)


@contextmanager
def for_a_graph() -> Iterator[None]:
    """What it keeps must be writable outside inference mode, and autocast's copies of weights would not last."""
    is_autocast, autocast_type = torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")
    uncached = torch.autocast("cuda", autocast_type, cache_enabled=False) if is_autocast else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), uncached:
        yield


def _corner(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    return tensor if tensor.shape[: len(sizes)] == tuple(sizes) else tensor[tuple(map(slice, sizes))]
