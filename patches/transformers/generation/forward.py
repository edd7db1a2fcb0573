"""A plain call of a packed decoder without gradients: a prompt, a text to score, or a step of anyone's loop.

The decoder is the part of a model that holds its layers. Whatever stands around it runs as ever: a head of any kind,
a loss, a vision tower, PEFT, or a user's subclass.
"""

from __future__ import annotations

import weakref
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from compat_patches.decoding import payoff
from compat_patches.decoding.payoff import Outlook
from compat_patches.decoding.runner import Runner, Session
from compat_patches.engine.messages import summary_of
from compat_patches.graphs.guard import Uncapturable
from compat_patches.layers.tracing import is_capturing, is_transformed

from . import attachment, context, prompt_cache
from .arguments import Arguments
from .cache_adapter import AttachedCache
from .frontend import TransformersFrontend
from .prompt_cache import PromptCache

_LEAST_ROOM = 16  # tokens


class Loop:
    """Calls over one cache, between which only transformers' own code runs."""

    def __init__(self, cache: Any, outlook: Outlook) -> None:
        self.cache, self.outlook = cache, outlook
        self.session: Session | None = None
        self.attached: AttachedCache | None = None

    def close(self) -> None:
        if self.session is not None:
            self.session.__exit__()
        if self.attached is not None and self.attached.follow_crop():
            self.attached.detach()


known_loop: ContextVar[Loop | None] = ContextVar("known_loop", default=None)
# Between the calls of any other loop. An entry goes with its cache, or as soon as anyone else changes that.
_parked: weakref.WeakKeyDictionary[Any, tuple[AttachedCache, object]] = weakref.WeakKeyDictionary()


def replayed(decoder: Any, installation: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the decoder would return. None if its own code must run, and then the cache is as it was."""
    if is_transformed() or (call := Arguments.of(decoder, args, kwargs)) is None or is_capturing(call.tokens):
        return None
    runner, own = attachment.runner_of(decoder, installation), attachment.attachment_of(decoder)
    if (batches := context.serving.get()) is not None:
        return batches.replayed(decoder, runner, kwargs)
    is_decoding = int(call.tokens.shape[1] == 1)
    if own.calls_to_skip and is_decoding == own.refusal[1]:
        own.calls_to_skip -= 1
        runner.status.note(*own.refusal)
        return None
    loop = known_loop.get()
    try:
        if loop is not None and loop.cache is call.cache:
            loop.session = loop.session or runner.session(decoder, checks_each_step=False)
            loop.session.outlook = loop.outlook
            return _replayed(runner, loop.session, call, loop)
        with runner.session(decoder) as session:
            session.outlook = Outlook(1, 1, context.longest_answer.get())
            output = _replayed(runner, session, call, None)
        if session.refusal:
            own.calls_to_skip, own.refusal = payoff.BREAK_EVEN - 1, (session.refusal, is_decoding)
        return output
    except Uncapturable as refusal:
        runner.status.note(refusal.reason, is_decoding)
    return None


def _replayed(runner: Runner, session: Session, call: Arguments, loop: Loop | None) -> Any:
    assert isinstance(runner.frontend, TransformersFrontend)
    call.check()
    own: PromptCache | AttachedCache
    if call.cache is None or prompt_cache.is_empty(call.cache):
        cache, own = _for_a_prompt(call)
    else:
        cache, own = call.cache, _attached(call, loop)
    hidden: Tensor | None = session.replay(call.batch(own.lengths, is_known=loop is not None), own)
    if hidden is None:
        return None
    if isinstance(own, AttachedCache):
        _park(own, loop)
    elif cache is not None:
        own.hand_over(cache)
    output = runner.frontend.output(hidden, cache)
    return output if call.returns_dict else output.to_tuple()


def _for_a_prompt(call: Arguments) -> tuple[Any, PromptCache]:
    """The cache that the caller is to get, and ours."""
    try:
        cache = prompt_cache.new_cache(call.decoder) if call.cache is None and call.uses_cache else call.cache
        own = prompt_cache.cache_for_a_prompt(call.decoder, call.tokens.shape, is_kept=call.uses_cache)
        if cache is not None:
            own.require_fit(cache)
        return cache, own
    except Uncapturable:
        raise
    except Exception as error:  # memory is short, or the family's config has other names or a value for each layer
        raise Uncapturable(f"making a KV cache for its prompt failed with {summary_of(error)}") from None


def _attached(call: Arguments, loop: Loop | None) -> AttachedCache:
    """Until `_park`, nothing else holds it: it would keep the old tensors alive while an eager step makes new ones."""
    attached = _parked.pop(call.cache, [None])[0]
    if loop is not None:
        attached, loop.attached = loop.attached if loop.attached and loop.attached.follow_crop() else None, None
    if attached is None or not attached.is_attached(call.cache):
        attached = AttachedCache(call.cache, call.cache_name, call.decoder.config)
    # Nobody knows how long a user's loop will run, so its room grows with what it has used.
    attached.steps_left = int(loop.outlook.at_most) if loop else _LEAST_ROOM * 4**attached.layout_version
    return attached


def _park(attached: AttachedCache, loop: Loop | None) -> None:
    if loop is not None:
        loop.attached = attached
        return
    cache = weakref.ref(attached.cache)

    def forget(view: object) -> None:
        if (alive := cache()) is not None:
            _parked.pop(alive, None)

    _parked[cache()] = attached, weakref.ref(attached.first_view(), forget)
