"""Continuous batching, as in `generate_batch` and `transformers serve`. The scheduler and the cache stay transformers'.

Its batch is one row with the new tokens of all requests, and the slots of the cache that each reads and writes. We run
the requests with one new token as a graph, and the prompts in rectangles on the fused kernels. A batch that cannot be
served so runs as ever, which writes the same slots again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat_patches.decoding.batch import Batch
from compat_patches.decoding.payoff import Outlook
from compat_patches.decoding.prompts import host_bound_tokens
from compat_patches.decoding.runner import Runner, Session
from compat_patches.decoding.slot_cache import SlotCache
from compat_patches.graphs.guard import Uncapturable

from ..._shared.scoped import substituted
from .frontend import TransformersFrontend

_OF_THE_BATCH = {
    *("input_ids", "position_ids", "attention_mask", "cache", "use_cache", "is_causal", "read_index", "write_index"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_seqlen_q", "max_seqlen_k", "max_length_q", "max_length_k"),
    *("logits_indices", "logits_processor_args", "logits_to_keep"),
}
_FEWEST_ROWS = (4, 16)  # then powers of two. Few graphs must do, since the batch keeps changing its size


class _Request(NamedTuple):
    length: int  # before this step
    tokens: int  # new ones
    first_token: int  # in the batch's row
    first_slot: int  # in the list of all requests' slots


class Batches:
    """Serves the steps of one scheduler."""

    def __init__(self) -> None:
        self.build_mask: Callable[[], None] | None = None  # which takes longer than a replay, so it has been put off
        self.was_replayed = False
        self.most_steps = 1  # that any request may still need
        self.is_settled = False  # whether only a race with another thread could have changed the model
        self._cache: SlotCache | None = None
        self._free_padding = 0  # tokens, which take the GPU less time than another step takes Python
        self._most_rows = 0  # of a graph that has served it

    def replayed(self, decoder: Any, runner: Runner, given: dict[str, Any]) -> Any:
        """What the decoder would return. None if its own code must run."""
        hidden, config = None, decoder.config
        plain = config._attn_implementation.removeprefix("paged|")  # which a new graph is checked against
        # Thousands of experts take ten steps' time to check. All else is checked in either case.
        session = runner.session(decoder, checks_each_step=not self.is_settled, follows_prefill=self.is_settled)
        try:
            with substituted(config, _attn_implementation_internal=plain), session:
                session.outlook = Outlook(self.most_steps, self.most_steps)
                hidden = self._hidden_states(decoder, session, given)
        except Uncapturable as refusal:
            runner.status.note(refusal.reason, decoding_steps=1)
        self.was_replayed = hidden is not None
        if hidden is None:
            self.catch_up()
            return None
        self.build_mask = None
        assert isinstance(runner.frontend, TransformersFrontend)
        return runner.frontend.output(hidden[None], None)

    def catch_up(self) -> None:
        build_mask, self.build_mask = self.build_mask, None
        if build_mask is not None:
            build_mask()

    def _hidden_states(self, decoder: Any, session: Session, given: dict[str, Any]) -> Tensor | None:
        given = {name: each for name, each in given.items() if each is not None}
        for name in sorted(given.keys() - _OF_THE_BATCH):
            if not (name.startswith("output_") and given[name] is False):
                raise Uncapturable(f"the model is given {name}")
        if "input_ids" not in given or given["position_ids"].shape != given["input_ids"].shape:
            raise Uncapturable("its batch has positions of its own kind")
        tokens, positions, layers = given["input_ids"][0], given["position_ids"][0], _layers_of(given["cache"])
        if self._cache is None or not self._cache.is_over(layers):
            self._cache = SlotCache(layers)
            self._free_padding = 2 * host_bound_tokens(decoder, self._cache)
        if tokens.is_cuda:  # the scheduler has filled its tensors on another stream
            torch.cuda.current_stream(tokens.device).wait_stream(torch.cuda.default_stream(tokens.device))
        (read,), (written,), requests, hidden = given["read_index"], given["write_index"], _requests_of(given), None
        for group in _groups(requests, self._free_padding):
            for rows in self._rows_for(group, len(requests)):
                batch, places = self._select(group, rows, tokens, positions, read if len(read) else written)
                if (result := session.replay(batch, self._cache)) is not None:
                    break
            else:
                return None
            self._most_rows = max(self._most_rows, rows) if group[0].tokens == 1 else self._most_rows
            hidden = result.new_empty(len(tokens) + 1, result.shape[-1]) if hidden is None else hidden
            hidden[places] = result
        return None if hidden is None else hidden[:-1]

    def _rows_for(self, group: Sequence[_Request], requests: int) -> list[int]:
        """The best first. Those that still read their prompts will soon decode too, and any graph beats none."""
        if group[0].tokens > 1:
            return [len(group)]
        rows = next((rows for rows in _FEWEST_ROWS if requests <= rows), 1 << (requests - 1).bit_length())
        return sorted({rows, max(rows, self._most_rows)})

    def _select(
        self, group: Sequence[_Request], rows: int, tokens: Tensor, positions: Tensor, slots: Tensor
    ) -> tuple[Batch, Tensor]:
        """Turns the cache to these requests. Returns their batch, and where its tokens are in the scheduler's row."""
        assert self._cache is not None
        lengths, counts, *firsts = zip(*group, *[_Request(0, 0, 0, 0)] * (rows - len(group)))
        first_tokens, first_slots, ends = torch.tensor([*firsts, counts], device=tokens.device)[:, :, None]
        columns = torch.arange(counts[0], device=tokens.device)
        places = torch.where(columns < ends, first_tokens + columns, len(tokens))  # the last takes the padding
        own = places.clamp(max=len(tokens) - 1)
        self._cache.select(lengths, counts, slots, first_slots)
        return Batch(tokens[own], counts, positions[own], padded_width=0 if counts[0] > 1 else None), places


def _layers_of(cache: Any) -> dict[int, tuple[Tensor, Tensor]]:
    """[slots, heads, width] keys and values."""
    own = vars(cache)
    allocators = own.get("group_cache_managers") or list(own.get("cache_allocators", {}).values())
    if [type(each).__name__ for each in allocators] != ["FullAttentionCacheAllocator"]:
        raise Uncapturable("its paged cache has a window, or latent keys")
    listed = dict(enumerate(zip(own.get("key_cache", ()), own.get("value_cache", ()))))
    layers: dict[int, tuple[Tensor, Tensor]] = listed or vars(allocators[0]).get("_kv_token_views", {})
    if not layers:
        raise Uncapturable("its paged cache is laid out in a new way")
    return layers


def _requests_of(given: dict[str, Any]) -> list[_Request]:
    ends = given["cu_seq_lens_k"]
    tokens, slots = torch.stack(
        [given["cu_seq_lens_q"], ends["full_attention"] if isinstance(ends, dict) else ends]
    ).tolist()
    spans = zip(tokens, tokens[1:], slots, slots[1:])
    return [_Request(last - first - (end - start), end - start, start, first) for start, end, first, last in spans]


def _groups(requests: Sequence[_Request], free_padding: int) -> Iterator[list[_Request]]:
    """The longest first. A prompt joins the group before it unless that adds much padding."""
    group: list[_Request] = []
    for request in sorted(requests, key=lambda each: -each.tokens):
        is_shorter = bool(group) and request.tokens < group[0].tokens
        if is_shorter and (request.tokens == 1 or _is_wasteful([*group, request], free_padding)):
            yield group
            group = []
        group.append(request)
    yield group


def _is_wasteful(group: Sequence[_Request], free_padding: int) -> bool:
    real = sum(each.tokens for each in group)
    return len(group) * group[0].tokens - real > max(real // 8, free_padding)
