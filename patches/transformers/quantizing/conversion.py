"""`compat-patches quantize`: from a model or an adapter to a folder that vLLM, gptqmodel and we can load."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn

from compat_patches.checkpoints.saving import replacing_model
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.passes.convert import packed_layers
from compat_patches.passes.dequantize import dequantize_layers, fold_activation_scales
from compat_patches.quantizing.linears import matrix_of

from ..._shared.quantizing.refusals import require_finite
from ..._shared.scoped import substituted
from ..moe.unfuse import adapt_conversions, unfuse_experts
from .blocks import Blocks
from .calibration_data import Sample, windows
from .sequential import quantize_blocks
from .settings import misfit, portable_group_size, recipe_of, saved_settings
from .source_model import SourceModel

_WIDTH_MULTIPLE = 32  # gptqmodel's layers take no other widths


class Outcome(NamedTuple):
    packed_layers: int
    too_narrow: list[str]  # the layers that stay dense for their widths


class Conversion:
    """Making one checks all that can be checked without the weights."""

    def __init__(
        self, name: str, samples: Sequence[Sample], bits: int, group_size: int | None, trust_remote_code: bool
    ) -> None:
        self.source = source = SourceModel(name, trust_remote_code)
        self._inputs = source.planned_blocks.inputs(_WIDTH_MULTIPLE)
        if not self._inputs:
            raise ValueError(f"Cannot quantize {name}: no layer's widths are multiples of {_WIDTH_MULTIPLE}.")
        if group_size and (problem := misfit(group_size, self._inputs)):
            raise ValueError(problem)
        self.group_size = group_size or portable_group_size(self._inputs) or _WIDTH_MULTIPLE
        self._settings = transformers.GPTQConfig(bits, group_size=self.group_size)
        self.tokenizer = source.tokenizer()
        if samples and self.tokenizer is None:
            raise ValueError(f"{name} has no tokenizer to read the calibration data with.")
        self._batches = windows(samples, self.tokenizer, source.config) if samples else []
        self.tokens = sum(batch["input_ids"].numel() for batch in self._batches)

    def write(self, folder: Path) -> Outcome:
        """The files appear together, at the end."""
        with replacing_model(folder) as staged, tempfile.TemporaryDirectory(dir=staged.parent) as scratch:
            model = self._quantized(Path(scratch))
            model.save_pretrained(staged)
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(staged)
            for file in self.source.processor_files():
                shutil.copyfile(file, staged / file.name)
        too_narrow = [path for path in self.source.planned_blocks.inputs() if path not in self._inputs]
        return Outcome(len(packed_layers(model)), too_narrow)

    def _quantized(self, scratch: Path) -> Any:
        model, blocks = self.source.load(scratch)
        if self.source.adapter:
            self.source.adapter.attach(model)
        with blocks.only():
            self._make_plain(model)
            require_finite(model, "quantize")
        recipe = recipe_of(self._settings)._replace(width_multiple=_WIDTH_MULTIPLE)
        quantize_blocks(model, blocks, self._batches, recipe, lambda block: self._open(model, blocks, block))
        if conversions := getattr(model, "_weight_conversions", None):  # what `save_pretrained` reverses
            model._weight_conversions = adapt_conversions(model, conversions)
        model.config.quantization_config = saved_settings(self._settings, blocks)
        return model

    def _open(self, model: Any, blocks: Blocks, block: nn.Module) -> dict[str, Tensor]:
        """Returns what the adapter has added to the layers that were packed."""
        bases = {name: getattr(module, "base_layer", None) for name, module in block.named_modules()}
        before = {name: base.dense_weight().T for name, base in bases.items() if isinstance(base, QuantizedLinear)}
        with blocks.only(block), substituted(model, _weight_conversions=None):
            self._make_plain(model)
            unfuse_experts(model, lambda path: path.startswith(f"{blocks.path}."))
            require_finite(blocks.modules, "quantize", f"{blocks.path}.")
        return {name: matrix_of(block.get_submodule(name)) - before.pop(name) for name in list(before)}

    def _make_plain(self, model: Any) -> None:
        dequantize_layers(model)
        if self.source.adapter:
            self.source.adapter.merge()
        fold_activation_scales(model)
