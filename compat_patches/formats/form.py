"""The one reversible transform between a tensor as a file stores it and the same tensor as a kernel reads it.

    the file's  --- Transform --->  its layout's  --- ReorderedLayout --->  the fastest kernel's

Either step may be missing. The second applies to the codes alone.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .reordered import ReorderedLayout


@dataclass(frozen=True)
class Transform(ABC):
    """Both directions may return a view that is not contiguous."""

    @abstractmethod
    def apply(self, stored: Tensor) -> Tensor: ...

    @abstractmethod
    def invert(self, tensor: Tensor) -> Tensor: ...


class Form(NamedTuple):
    """How one of a file's tensors is held. With no step, it is held as it is stored."""

    transform: Transform | None = None
    layout: ReorderedLayout | None = None

    def apply(self, stored: Tensor, order: Tensor | None) -> Tensor:
        tensor = stored if self.transform is None else self.transform.apply(stored)
        return (tensor if self.layout is None else self.layout.reorder(tensor, order)).contiguous()

    def invert(self, held: Tensor, order: Tensor | None) -> Tensor:
        tensor = held if self.layout is None else self.layout.restore(held, order)
        return (tensor if self.transform is None else self.transform.invert(tensor)).contiguous()


AS_STORED = Form()


@functools.cache
def key_of(form: Form) -> str:
    """Names a form by a string, which torch.compile can guard."""
    return repr(form)
