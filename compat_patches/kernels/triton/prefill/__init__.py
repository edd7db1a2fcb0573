"""Attention of many new tokens over a KV cache, contiguous or paged."""

from . import check  # noqa: F401  (which registers the kernels)
from .launch import attend, obstacle

__all__ = ["attend", "obstacle"]
