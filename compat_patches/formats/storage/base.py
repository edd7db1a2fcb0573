"""The plain case, in which a file holds a layout's own tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ..layout import FLOATS, Layout, TensorSpec
from ..weight import PackedWeight


@dataclass(frozen=True)
class Storage:
    """One layer's tensors in a file. They are named without the layer's path, and the bias is not among them."""

    repacks: ClassVar[bool] = False

    layout: Layout  # of the weight that `read` gives

    def specs(self) -> dict[str, TensorSpec]:
        """The tensors that hold the weight."""
        return {self.layout.tensor_names[field]: spec for field, spec in self.layout.tensor_specs().items()}

    def records(self) -> Mapping[str, object]:
        """The tensors that only describe it, each with the value that it must have, or None if any will do."""
        return {}

    def read(self, tensors: Mapping[str, Tensor]) -> PackedWeight:
        """The result may be made of views that are not contiguous."""
        names = self.layout.tensor_names
        return PackedWeight(self.layout, **{field: tensors[name] for field, name in names.items() if name in tensors})

    def write(self, weight: PackedWeight) -> dict[str, Tensor]:
        """The inverse of `read`, without the records."""
        tensors = {name: getattr(weight, field) for field, name in self.layout.tensor_names.items()}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        """Raises ValueError unless the tensors that are there fit this layer."""
        self.layout.check_sizes()
        for name, expected in self.records().items():
            tensor = tensors.get(name)
            if tensor is not None and expected is not None and not tensor.is_meta and tensor.tolist() != expected:
                raise ValueError(f"{name} is {tensor.tolist()}, but {self} needs {expected}")
        for name, spec in self.specs().items():
            tensor = tensors.get(name)
            if tensor is not None and tensor.shape != spec.shape:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {self} needs {spec.shape}")
            if tensor is not None and tensor.dtype not in spec.dtypes:
                needed = "a floating-point type" if spec.dtypes == FLOATS else spec.dtypes[0]
                raise ValueError(f"{name} is {tensor.dtype}, but {self} needs {needed}")

    @property
    def bits(self) -> float:
        return self.layout.bits

    def __str__(self) -> str:
        layout = self.layout
        return (
            f"a {self.bits:g}-bit layer with {layout.in_features} inputs, {layout.out_features} outputs "
            f"and group_size={layout.group_size}"
        )
