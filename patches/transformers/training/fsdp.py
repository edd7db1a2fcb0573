"""FSDP2 shards parameters, and leaves each process a whole copy of the buffers. Packed weights are buffers."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from compat_patches.editor import Editor, Function
from compat_patches.passes.convert import adopt_layers, packed_layers
from compat_patches.passes.idle_experts import cover_idle_experts
from compat_patches.passes.shard import hand_to_fsdp, is_held_by_fsdp
from compat_patches.record import NotNeeded

from ..._shared.scoped import Overlay, substituted


def shard_packed_weights(module: ModuleType, editor: Editor) -> None:
    if torch.__version__ < "2.8":
        raise NotNeeded("before torch 2.8, FSDP cannot shard tensors of several types")

    def with_packed_weights(original: Function) -> Function:
        def fully_shard(module: Any, *args: Any, **kwargs: Any) -> Any:
            roots = module if isinstance(module, (list, tuple)) else [module]
            for root in (root for root in roots if isinstance(root, nn.Module)):
                adopt_layers(root)
                for layer in packed_layers(root).values():
                    if not is_held_by_fsdp(layer):
                        hand_to_fsdp(layer)
                cover_idle_experts(root.modules())
            return original(module, *args, **kwargs)

        return fully_shard

    editor.wrap("fully_shard", with_packed_weights, ("module",))


def keep_packed_types(module: ModuleType, editor: Editor) -> None:
    def never_cast(original: Function) -> Function:
        """Mixed precision would round float16 scales to bfloat16, and so change the weights."""

        def init_dtype_attrs(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if is_held_by_fsdp(self._module_info.module) and not self.sharded_param.requires_grad:
                self.param_dtype = None

        return init_dtype_attrs

    def taking_integers(original: Function) -> Function:
        """Some releases of torch make each shard a trainable parameter at first, which integers cannot be."""

        def init_sharded_param(self: Any, param: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not is_held_by_fsdp(self._module_info.module):
                return original(self, param, *args, **kwargs)
            with substituted(module, nn=Overlay(nn, Parameter=_parameter)):
                return original(self, param, *args, **kwargs)

        return init_sharded_param

    editor.wrap("FSDPParam.init_dtype_attrs", never_cast, ("self", "mp_policy"))
    editor.wrap("FSDPParam._init_sharded_param", taking_integers, ("self", "param"))


def _parameter(data: Tensor, requires_grad: bool = True) -> nn.Parameter:
    return nn.Parameter(data, requires_grad and data.is_floating_point())
