"""auto-gptq passes two download options that transformers 5 has retired."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function
from compat_patches.record import NotNeeded

from .._shared.scoped import Overlay, substituted


def install(module: ModuleType, editor: Editor) -> None:
    def loader(original: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            classes = {name: getattr(module, name) for name in ("AutoConfig", "AutoModelForCausalLM")}
            current = {name: Overlay(c, from_pretrained=_updating(c.from_pretrained)) for name, c in classes.items()}
            with substituted(module, **current, get_checkpoints=_updating(module.get_checkpoints)):
                return original(*args, **kwargs)

        return load

    def config_loader(original: Function) -> Function:
        def from_pretrained(*args: Any, **kwargs: Any) -> Any:
            with substituted(module, cached_file=_updating(module.cached_file)):
                return original(*args, **kwargs)

        return from_pretrained

    if module.transformers.__version__.startswith("4."):
        raise NotNeeded("transformers 4 still takes these options")
    editor.wrap("BaseGPTQForCausalLM.from_pretrained", loader)
    editor.wrap("BaseGPTQForCausalLM.from_quantized", loader)
    editor.wrap("BaseQuantizeConfig.from_pretrained", config_loader)


def _updating(function: Function) -> Function:
    def call(*args: Any, resume_download: object = None, use_auth_token: object = None, **kwargs: Any) -> Any:
        if use_auth_token is not None:
            kwargs.setdefault("token", use_auth_token)
        return function(*args, **kwargs)

    return call
