"""`release` is the module for the installed transformers."""

from compat_patches.engine.versions import is_at_least

from . import v4, v5

release = v5 if is_at_least("transformers", "5") else v4
