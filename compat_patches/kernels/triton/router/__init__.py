"""The choice of each token's experts, from its hidden state."""

from . import check  # noqa: F401  (which registers the kernel)
from .launch import MOST_EXPERTS, MOST_ROWS, Router, Rule

__all__ = ["MOST_EXPERTS", "MOST_ROWS", "Router", "Rule"]
