"""The scales of a graph's LoRA layers. They are kept on the GPU, so a change of one needs no new graph."""

from __future__ import annotations

from numbers import Real
from typing import Any

from torch import Tensor, nn

from .fusion.lora import FusedLora


class LiveScales:
    def __init__(self) -> None:
        self.tables: list[dict[str, Any]] = []  # each layer's `scaling`, in the user's model
        self.are_all_live = True  # false once PEFT's own code has run, which puts a scale into the graph as a number
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._values: list[object] = []

    def follow(self, module: Any, shadow: nn.Module) -> None:
        """Call for each module once it is fused, and before its parent is."""
        fused = vars(shadow).get("fused")
        if not isinstance(fused, FusedLora) or fused.adapter is None:
            return
        name, own_forward = next(n for n, a in module.lora_A.items() if a.weight is fused.adapter.a), fused.own_forward

        def noting(*args: Any, **kwargs: Any) -> Any:
            self.are_all_live = False
            return own_forward(*args, **kwargs)

        vars(shadow)["forward"] = vars(shadow)["fused"] = fused._replace(own_forward=noting)
        self.tables.append(module.scaling)
        self._names.append(name)
        self._tensors.append(fused.adapter.scale)
        self._values.append(module.scaling[name])

    def refresh(self) -> None:
        """What is no number is left to the check of the model."""
        values = list(map(dict.get, self.tables, self._names))
        for tensor, old, new in zip(self._tensors, self._values, values):
            if new is not old and isinstance(new, Real):
                tensor.fill_(float(new))
        self._values = values
