"""AMD Quark's export to AWQ. Without zero points its codes are signed, and a flip of the highest bit adds 8 to each."""

from __future__ import annotations

from torch import Tensor

from ..form import Transform
from .base import Part, Storage

_SIGN_BITS = 0x88888888 - 2**32


class FlippedSigns(Transform):
    def apply(self, stored: Tensor) -> Tensor:
        return stored ^ _SIGN_BITS

    def invert(self, tensor: Tensor) -> Tensor:
        return tensor ^ _SIGN_BITS


class SignedAwqStorage(Storage):
    def parts(self) -> dict[str, Part]:
        return {**super().parts(), "qweight": Part("qweight", FlippedSigns()), "qzeros": Part("zeros", FlippedSigns())}
