"""Lets PEFT take a packed layer for the `nn.Linear` that it stands for, so that PEFT's own layers do all the work."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch import nn

from compat_patches.checkpoints.checks import refuse
from compat_patches.checkpoints.patterns import faults_of_patterns
from compat_patches.editor import Editor, Function
from compat_patches.layers.lazy_weight import ReadOnlyWeight
from compat_patches.layers.linear import PackedModule, QuantizedLinear
from compat_patches.passes.convert import adopt_layers, is_packed, packed_layers, uncounted_weights
from compat_patches.passes.shard import is_divided
from compat_patches.record import Unrelated

from .._shared.scoped import substituted
from . import merging, quantized_lora
from .stacked_experts import targeting_separate_experts

_CHANGE_THE_BASE = ("pissa", "olora", "loftq", "corda", "astra", "lora_ga")  # values of `init_lora_weights`


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("BaseTuner.__init__", _after_adopting, ("self", "model"))
    editor.wrap("BaseTuner.inject_adapter", _into_packed_layers, ("self", "model", "adapter_name"))
    quantized_lora.count_as_linear(editor)
    editor.wrap("BaseTuner.merge_adapter", merging.refusing_packed_layers, ("self",))
    merging.wrap_tuners(module, editor)


def _after_adopting(original: Function) -> Function:
    """Some methods, such as VeRA, look at the layers before they inject anything."""

    def __init__(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        adopt_layers(model)
        # PEFT does this for a dense model only. Without it, reentrant checkpointing gives the adapter no gradient.
        is_checkpointed = any(vars(module).get("gradient_checkpointing") for module in model.modules())
        if is_checkpointed and any(map(is_packed, model.modules())) and not model.get_input_embeddings()._forward_hooks:
            model.enable_input_require_grads()
        original(self, model, *args, **kwargs)

    return __init__


def _into_packed_layers(original: Function) -> Function:
    def inject_adapter(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        config = self.peft_config[adapter_name]
        if not any(map(is_packed, model.modules())):
            with targeting_separate_experts(model, config, adapter_name):  # such as bitsandbytes'
                return original(self, model, adapter_name, *args, **kwargs)
        refuse(*faults_of_patterns(vars(config), (path for path, _ in model.named_modules())))
        _refuse_to_change_weights(config, model)
        _refuse_on_shares(config, model)
        adopt_layers(model)
        if getattr(config, "bias", "none") != "none":
            for layer in packed_layers(model).values():
                if isinstance(layer, QuantizedLinear) and not layer.bias_is_zero:
                    layer.make_parameter("bias")
        try:
            with targeting_separate_experts(model, config, adapter_name):
                return original(self, model, adapter_name, *args, **kwargs)
        except ReadOnlyWeight:
            raise _refusal(f"This {type(config).__name__}") from None

    return inject_adapter


def _refuse_to_change_weights(config: Any, model: nn.Module) -> None:
    start = str(getattr(config, "init_lora_weights", ""))
    if start.lower().startswith(_CHANGE_THE_BASE):
        raise _refusal(f"init_lora_weights={start!r}")
    if getattr(config, "kasa_config", None) is not None:
        raise _refusal("kasa_config")
    whole = tuple(getattr(config, "modules_to_save", None) or ())
    parameters = tuple(getattr(config, "target_parameters", None) or ())
    for path, module in model.named_modules():
        if path.endswith(whole) and any(map(is_packed, module.modules())):
            raise _refusal(f"Training {path}, which is in modules_to_save,")
        if f"{path}.weight".endswith(parameters) and is_packed(module):
            raise _refusal(f"Adapting {path}.weight, which is in target_parameters,")


def _refuse_on_shares(config: Any, model: nn.Module) -> None:
    """PEFT divides LoRA's two matrices as the layer is divided, and nothing else."""
    if any(map(is_divided, model.modules())):
        settings = [name for name in ("use_dora", "bias") if getattr(config, name, False) not in (False, "none")]
        if config.peft_type != "LORA" or settings:
            what = " with ".join([type(config).__name__, *settings])
            raise ValueError(f"{what} cannot be used with tensor parallelism. Use plain LoRA, or FSDP.")


def _refusal(what: str) -> ValueError:
    return ValueError(f"{what} has to change the base weights, which are packed. Call `model.dequantize()` first.")


def show_dense_weight(module: ModuleType, editor: Editor) -> None:
    """An adapter's `weight` would be the packed words, and T5 casts its activations to that dtype."""
    names = [
        name
        for name, kind in vars(module).items()
        if isinstance(kind, type)
        and kind.__module__ == module.__name__
        and any(base.__name__ in ("BaseTunerLayer", "LycorisLayer") for base in kind.__bases__)
    ]
    if not names:
        raise Unrelated
    for name in names:
        editor.add(f"{name}.weight", _weight_property(getattr(module, name)))


def _weight_property(kind: Any) -> property:
    def weight(self: Any) -> Any:
        layer = self.get_base_layer()
        return layer.weight if isinstance(layer, PackedModule) else super(kind, self).weight

    return property(weight)


def treat_formats_alike(module: ModuleType, editor: Editor) -> None:
    def as_for_gptq(original: Function) -> Function:
        """For a method that PEFT does not list, it would cast the model to float32 and leave checkpointing off."""

        def prepare(model: Any, *args: Any, **kwargs: Any) -> Any:
            if not any(map(is_packed, model.modules())):
                return original(model, *args, **kwargs)
            with substituted(model, quantization_method="gptq"):
                return original(model, *args, **kwargs)

        return prepare

    def unless_ours(original: Function) -> Function:
        """With GPTQ's settings in hand, PEFT would ask auto-gptq or gptqmodel which of their classes to expect."""

        def get_quantization_config(model: Any, method: str) -> Any:
            config = original(model, method)
            is_ours = config is not None and any(isinstance(layer, PackedModule) for layer in model.modules())
            return None if is_ours else config

        return get_quantization_config

    editor.wrap("prepare_model_for_kbit_training", as_for_gptq, ("model",))
    editor.wrap("get_quantization_config", unless_ours, ("model", "method"))


def count_packed_weights(module: ModuleType, editor: Editor) -> None:
    def counting(original: Function) -> Function:
        def get_nb_trainable_parameters(self: Any) -> tuple[int, int]:
            trainable, total = original(self)
            return trainable, total + uncounted_weights(self)

        return get_nb_trainable_parameters

    editor.wrap("PeftModel.get_nb_trainable_parameters", counting, ("self",))
