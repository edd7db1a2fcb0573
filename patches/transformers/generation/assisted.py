"""Prompt lookup and assistants. Their loop makes plain calls of the model, and crops the cache after each.

Those calls reach the decoder's graphs like any other. This tells them that they are one loop of known code, so the
model is checked once, and a cropped cache is written to where it is.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ..._shared.scoped import setting
from .call import has_callbacks, outlook_of
from .forward import Loop, known_loop
from .inputs import CACHE_NAMES


class AssistedCall(ExitStack):
    def __init__(self, model: Any, runner: object, loop_arguments: Mapping[str, Any]) -> None:
        super().__init__()
        cache = next((each for each in map(loop_arguments["model_kwargs"].get, CACHE_NAMES) if each is not None), None)
        if cache is not None and not has_callbacks(model, loop_arguments):
            loop = Loop(cache, outlook_of(loop_arguments)._replace(at_least=1))  # most steps may take several tokens
            self.callback(loop.close)
            self.enter_context(setting(known_loop, loop))

    def loop_arguments(self) -> dict[str, Any]:
        return {}
