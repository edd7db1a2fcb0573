"""`save_pretrained` for a packed model that is spread over processes. It writes what one process would."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from compat_patches.editor import Function
from compat_patches.engine.messages import summary_of
from compat_patches.passes.convert import is_packed
from compat_patches.passes.shard import is_divided, is_held_by_fsdp

from ..._shared.scoped import bound, substituted
from .gloo import sending_bytes


def gathering_first(original: Function) -> Function:
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "_hf_peft_config_loaded", False) or not any(map(is_packed, self.modules())):
            return original(self, *args, **kwargs)
        options = bound(original, self, *args, **kwargs).arguments
        is_spread = any(is_divided(layer) or is_held_by_fsdp(layer) for layer in self.modules())
        if is_spread and options.get("distributed_checkpoint"):
            raise ValueError("A packed model cannot be saved with distributed_checkpoint=True. Leave it out.")

        def save(tensors: dict[str, Any]) -> None:
            # transformers discards the argument `state_dict` if the model is quantized.
            with substituted(self, state_dict=lambda *args, **kwargs: dict(tensors)):
                original(self, *args, **kwargs)

        given, is_planned = options["state_dict"], getattr(self.config, "distributed_config", None) is not None
        if not is_spread or (given is not None and not is_planned and not any(map(is_divided, self.modules()))):
            return original(self, *args, **kwargs) if given is None else save(given)  # perhaps in one process alone
        with _ending_together(self, is_planned), sending_bytes(self):
            if any(map(is_divided, self.modules())):
                save(_with_whole_layers(self, self.state_dict() if given is None else given))
            elif is_planned:
                original(self, *args, **kwargs)  # transformers gathers what it has sharded itself
            elif tensors := _gathered_from_fsdp(self):
                save(tensors)
        return None

    return save_pretrained


@contextmanager
def _ending_together(model: Any, is_planned: bool) -> Iterator[None]:
    """The ranks that hold the model return once its files are in place, and all raise if one of them failed.

    That replaces transformers' barrier, which a rank that fails never reaches.
    """
    mesh = next((tensor.device_mesh for tensor in model.parameters() if hasattr(tensor, "device_mesh")), None)
    groups = [dist.group.WORLD] if is_planned or mesh is None else mesh.get_all_groups()
    failures: list[str] = []
    try:
        with substituted(model, barrier_after_gathered_checkpoint_save=lambda config: None):
            yield
    except Exception as error:
        failures = [f"rank {dist.get_rank()} stopped with {summary_of(error)}"]
        raise
    finally:
        for group in groups:
            reports: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(reports, failures, group)
            failures = [failure for report in reports for failure in report]
    if failures:
        raise OSError(f"The model was not saved: {failures[0]}")


def _with_whole_layers(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    layers = {path: layer for path, layer in model.named_modules() if is_divided(layer)}
    tensors = {key: tensor for key, tensor in tensors.items() if key.rpartition(".")[0] not in layers}
    for path, layer in layers.items():
        whole = layer.gather()
        if dist.get_rank() == 0:
            tensors.update({f"{path}.{name}": tensor for name, tensor in whole.items()})
    return tensors


def _gathered_from_fsdp(model: Any) -> dict[str, Any]:
    """Empty in all processes but the first."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
