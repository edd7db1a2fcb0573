"""`release` is the module for the installed transformers."""

from . import v4, v5
from .upstream import is_at_least

release = v5 if is_at_least("transformers", "5") else v4
