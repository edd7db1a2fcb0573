"""Refuses a quantization that cannot end well before it starts, and a damaged model before it is saved or used."""

from __future__ import annotations

import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import nn

from compat_patches.editor import Editor, Function

from .._shared.quantizing.refusals import require_finite, require_other_folder, require_packable
from .._shared.replaced_folder import loading_one_model
from .._shared.scoped import bound, substituted
from ..transformers.loading.library_checks import check_before_loading

_NEVER_CLIPPED = ("q_", "k_", "query", "key", "Wqkv")


def before_quantizing(module: ModuleType, editor: Editor) -> None:
    editor.wrap("AwqQuantizer.quantize", _checking_layers, ("self",))


def of_calibration_data(module: ModuleType, editor: Editor) -> None:
    editor.wrap("get_calib_dataset", _requiring_a_block, ("data",))


def before_saving_and_loading(module: ModuleType, editor: Editor) -> None:
    def loader(original: Function) -> Function:
        load = module.load_checkpoint_and_dispatch

        def check_and_load(model: Any, checkpoint: str, **options: Any) -> Any:
            entry = check_before_loading(model, checkpoint, "awq").checkpoint.entry
            # Of several files in a folder, accelerate would not take the one that was checked.
            path = os.path.join(checkpoint, entry) if os.path.isdir(checkpoint) else checkpoint
            return load(model, checkpoint=path, **options)

        def from_quantized(*args: Any, **kwargs: Any) -> Any:
            with substituted(module, load_checkpoint_and_dispatch=check_and_load):
                return original(*args, **kwargs)

        return from_quantized

    editor.wrap("BaseAWQForCausalLM.from_quantized", loader)
    editor.wrap("BaseAWQForCausalLM.from_quantized", lambda original: loading_one_model(original, tries=1))
    editor.wrap("BaseAWQForCausalLM.save_quantized", _checking_result, ("self", "save_dir"))


def _checking_layers(original: Function) -> Function:
    def quantize(self: Any) -> Any:
        if self.group_size <= 0:
            raise ValueError(f"AutoAWQ needs a positive q_group_size, not {self.group_size}.")
        linears = dict(_dense_linears(self.modules, self.modules_to_not_convert))
        if not linears:
            raise ValueError("The model has no linear layers left to quantize. Is it quantized already?")
        for name, linear in linears.items():
            clipped = self.apply_clip and not any(part in name for part in _NEVER_CLIPPED)
            require_packable(name, linear.in_features, linear.out_features, self.group_size, 64 if clipped else 32)
        require_finite(self.model, "quantize")
        return original(self)

    return quantize


def _requiring_a_block(original: Function) -> Function:
    def get_calib_dataset(*args: Any, **kwargs: Any) -> Any:
        arguments = bound(original, *args, **kwargs).arguments
        if isinstance(arguments["data"], list) and not any(arguments["data"]):
            raise ValueError("The calibration data is empty.")
        too_little = ValueError(
            f"The calibration data does not fill one block of max_calib_seq_len={arguments.get('max_seq_len')} tokens. "
            "AutoAWQ drops the samples that are longer than that, and joins the others."
        )
        try:
            blocks = original(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            if "non-empty list" in str(error):  # torch.cat, when no sample is left
                raise too_little from None
            raise
        if not blocks:
            raise too_little
        return blocks

    return get_calib_dataset


def _checking_result(original: Function) -> Function:
    def save_quantized(self: Any, save_dir: str, *args: Any, **kwargs: Any) -> Any:
        require_other_folder(self.model, save_dir)
        if not self.is_quantized:
            raise ValueError("Cannot save the model as quantized: quantize() has not run to its end.")
        layers, kept_dense = self.get_model_layers(self.model), self.quant_config.modules_to_not_convert
        dense = [name for name, _ in _dense_linears(layers, kept_dense)]
        if dense and not getattr(getattr(self, "quantizer", None), "export_compatible", False):
            raise ValueError(f"Cannot save the model: its config calls {dense[0]} quantized, and it is not.")
        require_finite(self.model, "save")
        return original(self, save_dir, *args, **kwargs)

    return save_quantized


def _dense_linears(layers: nn.ModuleList, kept_dense: list[str] | None) -> Iterator[tuple[str, nn.Linear]]:
    for number, layer in enumerate(layers):
        for name, linear in layer.named_modules():
            if isinstance(linear, nn.Linear) and not any(part in name for part in kept_dense or ()):
                yield f"{name} in layer {number}", linear
