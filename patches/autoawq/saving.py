"""What `save_quantized` writes is read rightly by transformers 4 and 5, and a save that fails loses nothing."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from compat_patches.checkpoints.saving import replacing_model
from compat_patches.editor import Editor, Function

from .._shared.quantizing.refusals import require_other_folder
from .._shared.quantizing.saved_config import add_older_names, editing_config
from .._shared.scoped import substituted
from .linears import is_packed


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("BaseAWQForCausalLM.save_quantized", _for_transformers_4_and_5, ("self", "save_dir"))


def _for_transformers_4_and_5(original: Function) -> Function:
    def save_quantized(self: Any, save_dir: str, *args: Any, **kwargs: Any) -> None:
        tensors = _without_tied_head(self.model)
        require_other_folder(self.model, save_dir)  # the checks inside see only the staging folder
        with replacing_model(save_dir) as staged:
            with substituted(self.model, state_dict=lambda **_: tensors):
                original(self, str(staged), *args, **kwargs)
            if (staged / "config.json").exists():  # on transformers 5, only rank 0 writes it
                with editing_config(staged) as settings:
                    add_older_names(settings)
                    if not any(map(is_packed, self.model.modules())):  # `export_compatible=True`, before `pack()`
                        del settings["quantization_config"]

    return save_quantized


def _without_tied_head(model: Any) -> dict[str, Any]:
    """Of two tied tensors one is saved. 0.2.7 keeps the head, and transformers looks for the embedding."""
    tensors, head = dict(model.state_dict()), model.get_output_embeddings()
    for name, module in model.named_modules():
        if module is head and head.weight is model.get_input_embeddings().weight:
            del tensors[f"{name}.weight"]
    return tensors
