"""Attention of a few new tokens over a KV cache, contiguous or paged."""

from . import check  # noqa: F401  (which registers the kernel)
from .launch import attend, obstacle
from .options import Prologue, Rotation, Scores, Temperature

__all__ = ["Prologue", "Rotation", "Scores", "Temperature", "attend", "obstacle"]
