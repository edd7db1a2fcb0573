"""What `save_quantized` writes is read rightly by transformers 4 and 5, and a save that fails loses nothing."""

from __future__ import annotations

from pathlib import PureWindowsPath
from types import ModuleType
from typing import Any

from compat_patches.checkpoints.saving import replacing_model
from compat_patches.editor import Editor, Function

from .._shared.quantizing.refusals import require_other_folder
from .._shared.quantizing.saved_config import add_older_names, editing_config
from .block_layers import block_layers, is_packed


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("BaseGPTQForCausalLM.save_quantized", _for_transformers_4_and_5, ("self", "save_dir"))


def _for_transformers_4_and_5(original: Function) -> Function:
    def save_quantized(self: Any, save_dir: str, *args: Any, **kwargs: Any) -> None:
        packed = {name: is_packed(layer) for _, name, layer in block_layers(self)}
        require_other_folder(self.model, save_dir)  # the checks inside see only the staging folder
        if base := self.quantize_config.model_file_base_name:  # after a load of shards, it is the path to them
            self.quantize_config.model_file_base_name = PureWindowsPath(base).name
        with replacing_model(save_dir) as staged:
            original(self, str(staged), *args, **kwargs)
            with editing_config(staged) as settings:
                add_older_names(settings)
                if not all(packed.values()):  # without this list, other loaders take a router to be quantized too
                    settings["quantization_config"]["modules_in_block_to_quantize"] = [list(filter(packed.get, packed))]
        self.quantize_config.model_name_or_path = save_dir

    return save_quantized
