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
    report(sys.modules["awq.quantize.scale"], editor)
    refuse_without_backup(module, editor)
