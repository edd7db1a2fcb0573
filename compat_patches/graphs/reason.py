"""Why a step runs eagerly. This file imports no torch."""

from __future__ import annotations

from typing import NamedTuple

WHILE_DECODING = "while the model decodes, if you can."


class Reason(NamedTuple):
    text: str  # it follows "because"
    remedy: str = ""  # a sentence, where a script can remove the reason
