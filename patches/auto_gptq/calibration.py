"""auto-gptq records the first layer's arguments and replays them through every layer, as layers were in 2024."""

from __future__ import annotations

from contextlib import ExitStack
from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function

from .._shared.quantizing.models import NN_WITH_RECORDER
from .._shared.scoped import Overlay, substituted


def in_model(module: ModuleType, editor: Editor) -> None:
    def replaying(original: Function) -> Function:
        def quantize(self: Any, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as hooks, substituted(module, nn=NN_WITH_RECORDER):
                for layer in self.model.get_submodule(self.layers_block_name):
                    hooks.enter_context(layer.register_forward_hook(_as_tuple))
                return original(self, *args, **kwargs)

        return quantize

    editor.wrap("BaseGPTQForCausalLM.quantize", replaying, ("self",))
    editor.wrap("BaseGPTQForCausalLM._prepare_examples_for_quantization", _with_one_pad_token, ("self",))


def in_solver(module: ModuleType, editor: Editor) -> None:
    editor.wrap("GPTQ.fasterquant", _rounding_without_data, ("self",))


def _as_tuple(layer: Any, inputs: Any, output: Any) -> Any:
    """Upstream takes `output[0]`, which of a bare tensor is the first sample."""
    return output if isinstance(output, (tuple, list)) else (output,)


def _with_one_pad_token(original: Function) -> Function:
    """Upstream falls back on `eos_token_id`, which may be a list or missing. Padding is masked, so any token does."""

    def prepare_examples(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = getattr(self.config, "pad_token_id", None) or getattr(self.config, "eos_token_id", None) or 0
        token = token[0] if isinstance(token, list) else token
        with substituted(self, config=Overlay(self.config, pad_token_id=token, eos_token_id=token)):
            return original(self, *args, **kwargs)

    return prepare_examples


def _rounding_without_data(original: Function) -> Function:
    """GPTQ zeroes the weights of inputs that were always zero, which for an idle expert is all of them."""

    def fasterquant(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.H.diagonal().any():
            self.H.fill_diagonal_(1)  # with this Hessian, GPTQ rounds to nearest
            self.nsamples = 1
        return original(self, *args, **kwargs)

    return fasterquant
