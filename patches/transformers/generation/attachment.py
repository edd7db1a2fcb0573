"""A model's runner and the status of its decoding, as an attribute of that model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from compat_patches.decoding.status import Options, Status
from compat_patches.layers.binding import Transient

if TYPE_CHECKING:
    from compat_patches.decoding.runner import Runner

_ATTRIBUTE = "_decoding"
_latest = [Status()]  # `status()` has one line for the process, which is about the model that generated last


class _Attachment(Transient):
    def __init__(self, model: Any) -> None:
        self.model_id, self.status = id(model), Status()
        self.runner: Runner | None = None
        self.made_for: object = None


def options_for(model: Any) -> Options:
    """The patch `transformers.fused-decoding` wraps this."""
    return Options()


def runner_of(model: Any, installation: object) -> Runner:
    from compat_patches.decoding.runner import Runner

    from .frontend import TransformersFrontend

    attachment, options = _attachment_of(model), options_for(model)
    if attachment.runner is None or attachment.made_for != (installation, options):
        attachment.runner = Runner(TransformersFrontend(model), options, attachment.status)
        attachment.made_for = installation, options
    return attachment.runner


def status_of(model: Any) -> Status:
    return _attachment_of(model).status


def latest_status() -> Status:
    return _latest[0]


def _attachment_of(model: Any) -> _Attachment:
    attachment: _Attachment | None = vars(model).get(_ATTRIBUTE)
    if attachment is None or attachment.model_id != id(model):  # a shallow copy comes with its original's
        attachment = vars(model)[_ATTRIBUTE] = _Attachment(model)
    _latest[0] = attachment.status
    return attachment
