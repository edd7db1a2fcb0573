"""What the hook on a decoder is told by the code around it, in the same thread."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

ATTACHMENT = "_decoding"  # the attribute of a model or a decoder that holds its runner

is_bypassed = ContextVar("is_bypassed", default=False)  # while a call of a decoder must run its own code
longest_answer: ContextVar[float] = ContextVar("longest_answer", default=0)  # in steps, during a loop of `generate`
serving: ContextVar[Any] = ContextVar("serving", default=None)  # the `Batches`, during a step of continuous batching
