"""How files hold a packed weight. Where that is not how the kernels read it, a `Transform` leads there and back."""

from .base import ACTIVATION_SCALES, Storage
from .compressed_tensors import CompressedTensorsStorage, SignedBytesStorage
from .gptq_zeros import WordOffsetStorage
from .hqq import HqqStorage
from .quark import SignedAwqStorage
from .rows import CODES, RowStorage

__all__ = [
    "ACTIVATION_SCALES",
    "CODES",
    "CompressedTensorsStorage",
    "HqqStorage",
    "RowStorage",
    "SignedAwqStorage",
    "SignedBytesStorage",
    "Storage",
    "WordOffsetStorage",
]
