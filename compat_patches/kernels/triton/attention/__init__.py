"""Attention of a few new tokens over a KV cache, contiguous or paged."""

from . import check  # noqa: F401  (which registers the kernel)
from .launch import Prologue, Scores, attend, obstacle

__all__ = ["Prologue", "Scores", "attend", "obstacle"]
