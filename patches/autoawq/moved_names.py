"""Where only a lent name lets AutoAWQ import, its faults on the CPU are ours to guard against."""

from __future__ import annotations

import sys
from types import ModuleType

from compat_patches.editor import Editor

from ..moved_names import report
from .cpu import refuse_without_backup


def guard_quantizer(module: ModuleType, editor: Editor) -> None:
    report(sys.modules["awq.quantize.scale"], editor)
    refuse_without_backup(module, editor)
