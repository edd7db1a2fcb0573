"""The plain case, in which a file holds a layout's own tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..form import Transform
from ..layout import Layout, TensorSpec
from ..weight import PackedWeight

# These round activations or the KV cache. Layers run without that, and keep them only to be saved again.
ACTIVATION_SCALES = (
    *("input_scale", "input_global_scale", "input_zero_point", "input_scale_ub", "activation_scale", "act_scale"),
    *("qscale_act", "output_scale", "output_zero_point", "kv_scale", "prob_output_scale", "k_bias", "v_bias"),
    *(f"{operand}_{kind}" for operand in "qkv" for kind in ("scale", "global_scale", "zero_point")),
)


class Part(NamedTuple):
    """One of a file's tensors, as one of those that the layout declares."""

    declared: str
    transform: Transform | None = None


@dataclass(frozen=True)
class Storage:
    """One layer's tensors in a file. They are named without the layer's path, and the bias is not among them."""

    layout: Layout  # of the weight that `read` gives

    def parts(self) -> dict[str, Part]:
        """The tensors that hold the weight, the codes first."""
        return {self.layout.tensor_names.get(name, name): Part(name) for name in self.layout.tensor_specs()}

    def specs(self) -> dict[str, TensorSpec]:
        """Of the same tensors."""
        specs = self.layout.tensor_specs()
        return {name: specs[part.declared] for name, part in self.parts().items()}

    def records(self) -> Mapping[str, object]:
        """The tensors that only describe it, each with the value that it must have, or None if any will do."""
        return {}

    def implied(self, device: torch.device) -> dict[str, Tensor]:
        """The layout's tensors that the file leaves out. Layers may share these, so no caller must be given one."""
        return {}

    def read(self, stored: Mapping[str, Tensor]) -> PackedWeight:
        """The result may be made of views that are not contiguous."""
        tensors = {
            declared: stored[name] if transform is None else transform.apply(stored[name])
            for name, (declared, transform) in self.parts().items()
            if name in stored
        }
        return PackedWeight(self.layout, {**tensors, **self.implied(next(iter(tensors.values())).device)})

    def write(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `read`, without the records."""
        return {
            name: tensors[declared] if transform is None else transform.invert(tensors[declared])
            for name, (declared, transform) in self.parts().items()
            if declared in tensors
        }

    def check(self, stored: Mapping[str, Tensor]) -> None:
        """Raises ValueError unless the tensors that are there fit this layer."""
        self.layout.check_sizes()
        for name, expected in self.records().items():
            tensor = stored.get(name)
            if tensor is not None and expected is not None and not tensor.is_meta and tensor.tolist() != expected:
                raise ValueError(f"{name} is {tensor.tolist()}, but {self} needs {expected}")
        for name, spec in self.specs().items():
            try:
                if name in stored:
                    spec.check(name, stored[name], self)
            except TypeError as error:
                raise ValueError(*error.args) from None

    @property
    def bits(self) -> float:
        return self.layout.bits

    def __str__(self) -> str:
        layout = self.layout
        return (
            f"a {self.bits:g}-bit layer with {layout.in_features} inputs, {layout.out_features} outputs "
            f"and group_size={layout.group_size}"
        )
