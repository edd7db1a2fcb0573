"""Runs an attention layer's own code on stubs, and follows what reaches the cache and the attention function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...graphs.guard import CaptureGuard
from ...kernels.triton.attention import Rotation, Scores, Temperature
from ...torch_internals import scaled_dot_product_attention
from ..attention import Interception
from ..frontend import Frontend, Past
from .probing import Stub, agree, noise, with_stubs

_FAR_POSITIONS = (10**6, 3 * 10**5)  # some families scale their queries beyond their original context
_ROTATIONS = {
    "full": [
        Rotation(kind, *pairs)
        for kind in ("elements", "twice")
        for pairs in ((False, False), (True, True), (True, False))
    ],
    "half": [Rotation("pairs"), Rotation("pairs", True, True)],
    "complex": [Rotation("complex", True, True)],
}


class Tables(NamedTuple):
    """Made-up rotary embeddings for two sequences of one token. In complex ones, `cos` and `sin` are one tensor."""

    form: str
    cos: Tensor
    sin: Tensor

    def as_argument(self) -> Any:
        return torch.view_as_complex(self.cos.view(2, 1, -1, 2)) if self.form == "complex" else (self.cos, self.sin)

    def rotation_from(self, before: Tensor, after: Tensor) -> Rotation | None:
        return next((own for own in _ROTATIONS[self.form] if self.agree(after, own(before, self.cos, self.sin))), None)

    def agree(self, got: Tensor, rotated: Tensor) -> bool:
        """A complex product rounds its terms in its own way."""
        return agree(got, rotated, sums=self.form == "complex")


def tables_for(width: int) -> Iterator[Tables]:
    """The forms in which families pass the embeddings that turn so many elements, the usual one first."""
    yield Tables("full", noise(4, 2, 1, width), noise(5, 2, 1, width))
    yield Tables("half", noise(4, 2, 1, width // 2), noise(5, 2, 1, width // 2))
    yield Tables("complex", noise(4, 2, 1, width), noise(4, 2, 1, width))


class Seen(NamedTuple):
    """Tensors are [2 sequences, heads, width]."""

    layer: int
    stored: tuple[Tensor, Tensor]  # the keys and values that went into the cache
    query: Tensor
    key: Tensor
    value: Tensor
    scores: Scores
    output: Tensor
    results: int  # how many values `forward` returns: the output, the weights, and in older code the cache


class _Spy(Interception):
    def __init__(self, attended: Tensor) -> None:
        super().__init__(lambda *_: attended)
        self.calls: list[tuple[Any, ...]] = []
        self._attended = attended

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float, scores: Scores) -> Tensor:
        assert mask is None and not dropout
        self.calls.append((query.squeeze(2), key.squeeze(2), value.squeeze(2), scores))
        return self._attended[:, None].clone()


def observe(
    module: Any, stubs: Mapping[str, nn.Module], x: Tensor, attended: Tensor, tables: Tables, frontend: Frontend
) -> Seen:
    """`attended` is what attention is to give. It raises if the layer does more than append and attend once."""
    stubs, positions = dict(stubs), _far_positions()[:, None]
    if own_rotary := _own_rotary(module):
        is_table, (_, cos, sin) = own_rotary.is_table, tables
        positions = torch.arange(2, device="cpu")[:, None] if is_table else positions
        stubs["rotary_emb"] = Stub(lambda *_, **__: (cos[:, 0], sin[:, 0]) if is_table else tables.as_argument())
    spy, guard = _Spy(attended), CaptureGuard([])
    guard.replacements[scaled_dot_product_attention] = spy.sdpa
    caches = frontend.cache_arguments(Past(spy.update, _FAR_POSITIONS[0], None, []))
    offered = dict(
        hidden_states=x.clone(),
        attention_mask=None,
        position_ids=positions,
        cache_position=positions[0],
        position_embeddings=tables.as_argument(),
        shared_kv_states={},  # for later layers that have no keys of their own
        **caches,
    )
    arguments = {name: value for name, value in offered.items() if name in inspect.signature(module.forward).parameters}
    with frontend.attending(spy), guard:
        output, *others = with_stubs(module, **stubs)(**arguments)
    ((layer, keys, values),), ((query, key, value, scores),) = spy.updates, spy.calls
    is_shared = offered["shared_kv_states"] and getattr(module.config, "num_kv_shared_layers", None) != 0
    if is_shared or not all(value is None or value in caches.values() for value in others):
        raise ValueError("it hands more on than its output")
    return Seen(layer, (keys.squeeze(2), values.squeeze(2)), query, key, value, scores, output, 1 + len(others))


def temperature_of(module: Any) -> Temperature | None:
    """The one that its config asks for, if any, at the positions of a probe."""
    rope = getattr(module.config, "rope_parameters", None) or {}
    beta = rope.get("llama_4_scaling_beta")
    return Temperature(beta, rope["original_max_position_embeddings"], _far_positions()) if beta else None


class Call(NamedTuple):
    """A layer's arguments, as the kernel takes them."""

    x: Tensor
    rotary: tuple[Tensor, Tensor] | None
    temperature: Temperature | None


def fused_forward(
    module: Any, seen: Seen, tables: Tables | None, compute: Callable[[Call], Tensor]
) -> Callable[..., Any]:
    """`compute` gives the layer's output. A call that is unlike the probe goes to the layer's own code."""
    own_forward, signature, own_rotary = module.forward, inspect.signature(module.forward), _own_rotary(module)
    temperature = temperature_of(module)

    def forward(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        x, embeddings, positions = (
            given.get(name) for name in ("hidden_states", "position_embeddings", "position_ids")
        )
        if not isinstance(x, Tensor) or x.dim() != 3 or (temperature and getattr(positions, "ndim", 0) != 2):
            return own_forward(*args, **kwargs)
        rotary = None
        if tables:
            if embeddings is None and own_rotary:
                embeddings = own_rotary.for_positions(x, positions)
            if (rotary := _by_row(embeddings, tables, x)) is None:
                return own_forward(*args, **kwargs)
        own = temperature and temperature._replace(positions=given["position_ids"].expand(x.shape[:2]).flatten().long())
        return (compute(Call(x, rotary, own)), None, given.get("past_key_value"))[: seen.results]

    return forward


def _by_row(embeddings: Any, tables: Tables, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """[sequences or 1, tokens, n] as a row for each of x's, or one for all. None unless they are like `tables`."""
    if isinstance(embeddings, Tensor) != (tables.form == "complex") or embeddings is None:
        return None
    both = [torch.view_as_real(embeddings).flatten(-2)] * 2 if tables.form == "complex" else embeddings
    if any(each.shape[1:] != (x.shape[1], tables.cos.shape[-1]) for each in both):
        return None
    cos, sin = ((each if x.shape[1] == 1 else each.expand(len(x), -1, -1)).flatten(0, 1) for each in both)
    return cos, sin


def _own_rotary(module: nn.Module) -> Any:
    """In older model code each layer has its own."""
    rotary = module._modules.get("rotary_emb")
    return rotary and vars(rotary).get("shared")


def _far_positions() -> Tensor:
    return torch.tensor(_FAR_POSITIONS, device="cpu")
