from __future__ import annotations

import tempfile
from pathlib import Path

from .loading import load_with_ours
from .tiny import assert_logits, logits, write_checkpoint


def dequantize() -> None:
    folder = Path(tempfile.mkdtemp())
    expected = write_checkpoint(folder, "awq", "mixtral")
    model = load_with_ours(folder).dequantize()
    assert not [name for name in model.state_dict() if name.endswith("qweight")], "a layer is still packed"
    assert_logits(logits(model), expected, "the dense model")
