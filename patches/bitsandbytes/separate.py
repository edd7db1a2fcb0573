"""What quantizing experts and reading quantized ones share. Either way, each projection becomes a layer of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import nn

from compat_patches.editor import Editor, Function

from .._shared.export import dequantize_model
from ..transformers.moe.unfuse import fused_paths, unfuse_experts, upstream_conversions

_CLASSES = {"quantizer_bnb_4bit": "Bnb4BitHfQuantizer", "quantizer_bnb_8bit": "Bnb8BitHfQuantizer"}


def quantizer_in(module: ModuleType) -> str:
    return _CLASSES[module.__name__.rpartition(".")[2]]


def wrap_preparation(module: ModuleType, editor: Editor, factory: Callable[[Function], Function]) -> None:
    """Of the method in which a quantizer replaces the empty model's layers. `device_map="auto"` is planned later."""
    method = f"{quantizer_in(module)}._process_model_before_weight_loading"
    editor.wrap(method, factory, ("self", "model", "device_map"))


def is_bitsandbytes(quantizer: object) -> bool:
    return any(kind.__name__ in _CLASSES.values() for kind in type(quantizer).__mro__)


def is_quantized(layer: object) -> bool:
    import bitsandbytes as bnb

    return isinstance(layer, (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt))


def separate_experts(model: Any, wanted: Callable[[str], bool]) -> None:
    """All if any is wanted, since transformers stacks every block's by one rule.

    Those stay that the checkpoint mixes with another block's, as ERNIE's does for text and vision.
    """
    if not any(map(wanted, fused_paths(model))):
        return
    mixed = tuple(target for step in upstream_conversions(model) for target in _several_targets(step))
    unfuse_experts(model, lambda path: not f"{path}.down_proj".endswith(mixed))
    for path, _ in separated(model):  # some families would initialise the stacks from their block
        vars(model.get_submodule(path.rpartition(".")[0]))["_is_hf_initialized"] = True


def separated(model: Any) -> Iterator[tuple[str, Any]]:
    """Each list of experts that took the place of stacks, with its path."""
    return ((path, module) for path, module in model.named_modules() if "fused_path" in vars(module))


@contextmanager
def keeping_dense(model: Any, layers: Mapping[str, nn.Module]) -> Iterator[None]:
    """Puts these layers back, by path, once the quantizer has replaced the ones that it chooses."""
    yield
    for path, layer in layers.items():
        model.set_submodule(path, layer)


def _several_targets(step: Any) -> list[str]:
    return step.target_patterns if hasattr(step, "operations") and len(step.target_patterns) > 1 else []


def without_prefix(model: Any, name: str) -> str:
    """A base model can be loaded from a checkpoint with a head, and the other way round."""
    return name.removeprefix(f"{model.base_model_prefix}.")


def stack_when_dequantized(module: ModuleType, editor: Editor) -> None:
    def stacking(original: Function) -> Function:
        def dequantize(self: Any, *args: Any, **kwargs: Any) -> Any:
            model = original(self, *args, **kwargs)
            has_adapter = any("base_layer" in module._modules for module in self.modules())  # which needs its layers
            return dequantize_model(self) if any(separated(self)) and not has_adapter else model

        return dequantize

    editor.wrap("PreTrainedModel.dequantize", stacking, ("self",))
