"""How files hold a packed weight. Where that is not how the kernels read it, a `Transform` leads there and back."""

from .base import Storage
from .compressed_tensors import CompressedTensorsStorage
from .gptq_zeros import WordOffsetStorage
from .hqq import HqqStorage

__all__ = ["CompressedTensorsStorage", "HqqStorage", "Storage", "WordOffsetStorage"]
