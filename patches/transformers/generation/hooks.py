"""Joins `GenerationMixin._sample`, the loop of greedy decoding and of sampling. The loop itself stays transformers'."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from compat_patches.editor import Editor, Function
from compat_patches.engine.messages import latest_note, note

from ..._shared.kernel_choice import offer_kernels
from ..._shared.scoped import bound
from . import switches

_PARAMETERS = ("self", "input_ids", "logits_processor", "stopping_criteria", "generation_config")
_OTHER_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}


def install(module: ModuleType, editor: Editor) -> None:
    offer_kernels(editor)
    editor.remark = lambda: latest_note("generate")
    editor.wrap("GenerationMixin.generate", _with_unplanned_attention)
    editor.wrap("GenerationMixin._sample", _with_fast_steps, _PARAMETERS)
    for method, name in _OTHER_LOOPS.items():
        if hasattr(module.GenerationMixin, method):
            editor.wrap(f"GenerationMixin.{method}", lambda loop, name=name: _noting_eager(loop, name))  # type: ignore[misc]


def enable_fusion(module: ModuleType, editor: Editor) -> None:
    offer_kernels(editor)
    editor.remark = lambda: latest_note("fusion")
    editor.of(switches).add("fuse", True)


def _with_unplanned_attention(generate: Function) -> Function:
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _has_packed_layers(self):
            return generate(self, *args, **kwargs)
        from .unplanned_attention import unplanned_attention

        with unplanned_attention():
            return generate(self, *args, **kwargs)

    return run


def _with_fast_steps(loop: Function) -> Function:
    installation = object()  # any change of the variables installs the patches anew, and so retires the graphs

    def sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _has_packed_layers(self):
            return loop(self, *args, **kwargs)
        from .call import GenerateCall
        from .sampling import sampling_waits_for_captures

        call = bound(loop, self, *args, **kwargs)
        with sampling_waits_for_captures(), GenerateCall(self, dict(call.arguments), installation) as stand_in:
            call.arguments.update(self=stand_in, stopping_criteria=stand_in.stopping_criteria())
            return loop(*call.args, **call.kwargs)

    return sample


def _noting_eager(loop: Function, name: str) -> Function:
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_packed_layers(self):
            note("generate", f"generate ran eagerly, because it uses {name}")
        return loop(self, *args, **kwargs)

    return run


def _has_packed_layers(model: Any) -> bool:
    return any(hasattr(type(module), "packed_weight") for module in model.modules())
