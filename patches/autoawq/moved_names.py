"""Without this patch AutoAWQ would not import here, and so could not reach its corruption of weights on the CPU.

So the patch also brings the guard against that.
"""

from __future__ import annotations

import sys
from types import ModuleType

from compat_patches.editor import Editor

from .._shared.moved_names import report
from .cpu import refuse_without_backup


def guard_quantizer(module: ModuleType, editor: Editor) -> None:
    """The first module that lacks a name may be imported before the quantizer or after it."""
    report(module, editor)
    quantizer = sys.modules.get("awq.quantize.quantizer")
    if quantizer is not None and hasattr(quantizer, "AwqQuantizer"):
        refuse_without_backup(quantizer, editor.of(quantizer))
