"""The layouts that no file has: an affine format with its codes in the order that some kernel reads fastest."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from .affine import AffineLayout
from .layout import TensorSpec


class ReorderedLayout(AffineLayout):
    """Mixed into the format that it reorders, whose scales and zero points it keeps.

    With act-order it also has `input_order`: row k of the codes belongs to input input_order[k].
    """

    reorders: ClassVar[type[AffineLayout]]

    @abstractmethod
    def reorder(self, qweight: Tensor, order: Tensor | None) -> Tensor:
        """This layout's codes, from those of the original one."""

    @abstractmethod
    def restore(self, qweight: Tensor, order: Tensor | None) -> Tensor:
        """The exact inverse of `reorder`."""

    def original(self) -> AffineLayout:
        return self.reorders(*self.arguments())

    def tensor_specs(self) -> dict[str, TensorSpec]:
        order = TensorSpec((self.in_features,), (torch.int32,), optional=True)
        return {**self.original().tensor_specs(), "input_order": order}
