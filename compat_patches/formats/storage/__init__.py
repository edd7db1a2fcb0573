"""How files hold a packed weight. Where that is not how the kernels read it, it is repacked, exactly and reversibly."""

from .base import Storage
from .compressed_tensors import CompressedTensorsStorage
from .gptq_zeros import WordOffsetStorage
from .hqq import HqqStorage

__all__ = ["CompressedTensorsStorage", "HqqStorage", "Storage", "WordOffsetStorage"]
