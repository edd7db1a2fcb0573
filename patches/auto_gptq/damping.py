"""GPTQ inverts each layer's Hessian by Cholesky, which fails if that is near singular or not finite."""

from __future__ import annotations

import warnings
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

from compat_patches.editor import Editor, Function

from .._shared.scoped import bound, setting

_LEAST_ON_A_RETRY = 0.01  # auto-gptq's default. With less, a factorisation may succeed and be mostly rounding error
_MOST = 1.0  # as large as the mean of the diagonal, which outweighs any rounding error

# The solver is given a layer without its name, which messages need.
_names: ContextVar[dict[Any, str] | None] = ContextVar("layer names", default=None)


def in_model(module: ModuleType, editor: Editor) -> None:
    editor.wrap("BaseGPTQForCausalLM.quantize", _naming_layers, ("self",))


def in_solver(module: ModuleType, editor: Editor) -> None:
    editor.wrap("GPTQ.fasterquant", _retrying, ("self", "blocksize", "percdamp"))


def _naming_layers(original: Function) -> Function:
    def quantize(self: Any, *args: Any, **kwargs: Any) -> Any:
        with setting(_names, {layer: name for name, layer in self.model.named_modules()}):
            return original(self, *args, **kwargs)

    return quantize


def _retrying(original: Function) -> Function:
    def fasterquant(self: Any, *args: Any, **kwargs: Any) -> Any:
        call, name = bound(original, self, *args, **kwargs), (_names.get() or {}).get(self.layer, self.layer)
        if not self.H.isfinite().all():
            raise ValueError(
                f"Cannot quantize {name}: its calibration inputs hold NaN or infinity. "
                "If float16 overflows in this model, load it in bfloat16 or float32."
            )
        hessian = self.H.to("cpu", copy=True)  # the solver changes its own, and then deletes it
        while True:
            damping = call.arguments["percdamp"]
            try:
                return original(*call.args, **call.kwargs)
            except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
                if damping >= _MOST:
                    raise ValueError(f"Cannot quantize {name}: even at a damping of {damping:g}, {error}") from error
            call.arguments["percdamp"] = more = min(max(10 * damping, _LEAST_ON_A_RETRY), _MOST)
            warnings.warn(
                f"compat_patches: the Cholesky factorisation for {name} failed at damp_percent={damping:g}, and is "
                f"tried again at {more:g}. More calibration data would avoid that.",
                RuntimeWarning,
                stacklevel=2,
            )
            self.H = hessian.to(self.dev, copy=True)

    return fasterquant
