"""A model's runner and the status of its decoding, as an attribute of that model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from compat_patches.decoding.status import Options, Status
from compat_patches.graphs.reason import Reason
from compat_patches.layers.binding import Transient

from .context import ATTACHMENT

if TYPE_CHECKING:
    from compat_patches.decoding.runner import Runner

_latest = [Status()]  # `status()` has one line for the process, which is about the model that ran last


class _Status(Status):
    def note(self, *args: Any, **kwargs: Any) -> None:
        _latest[0] = self
        super().note(*args, **kwargs)


class _Attachment(Transient):
    def __init__(self, model: Any) -> None:
        self.model_id, self.status = (
            id(model),
            _Status("generate" if hasattr(model, "generate") and model.can_generate() else "the decoder"),
        )
        self.runner: Runner | None = None
        self.made_for: object = None
        self.calls_to_skip = 0  # after a refusal, which takes a while to find again
        self.refusal = (Reason(""), 0)  # and whether that step had one token


def options_for(model: Any) -> Options:
    """The patch `transformers.fused-decoding` wraps this."""
    return Options()


def runner_of(model: Any, installation: object) -> Runner:
    from compat_patches.decoding.runner import Runner

    from .frontend import TransformersFrontend

    attachment, options = attachment_of(model), options_for(model)
    if attachment.runner is None or attachment.made_for != (installation, options):
        attachment.runner = Runner(TransformersFrontend(model), options, attachment.status)
        attachment.made_for, attachment.calls_to_skip = (installation, options), 0
    return attachment.runner


def status_of(model: Any) -> Status:
    return attachment_of(model).status


def latest_status() -> Status:
    return _latest[0]


def attachment_of(model: Any) -> _Attachment:
    attachment: _Attachment | None = vars(model).get(ATTACHMENT)
    if attachment is None or attachment.model_id != id(model):  # a shallow copy comes with its original's
        attachment = vars(model)[ATTACHMENT] = _Attachment(model)
    return attachment
