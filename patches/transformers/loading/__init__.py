"""Joins our loader, `compat_patches.checkpoints`, to transformers' `from_pretrained`. Start at route.py."""

# A pickle may import one of these files first. The patch must then go on before that file is half imported.
import transformers.modeling_utils  # noqa: F401
