from __future__ import annotations

import tempfile
from pathlib import Path

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from compat_patches.record import CannotCheck

from .loading import load_with_ours
from .tiny import assert_logits, logits, write_checkpoint


def dequantize() -> None:
    folder = Path(tempfile.mkdtemp())
    expected = write_checkpoint(folder, "awq", "mixtral")
    model = load_with_ours(folder).dequantize()
    assert not [name for name in model.state_dict() if name.endswith("qweight")], "a layer is still packed"
    assert_logits(logits(model), expected, "the dense model")


def distributed_quantized() -> None:
    """One process is enough to see what DDP would send."""
    if not (dist.is_available() and dist.is_gloo_available()):
        raise CannotCheck("this torch has no gloo")
    folder = Path(tempfile.mkdtemp())
    write_checkpoint(folder, "awq", "llama")
    model = load_with_ours(folder).cpu()
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=0, world_size=1)
    sent = [buffer for buffer in DistributedDataParallel(model).modules_buffers if not buffer.is_floating_point()]
    assert not sent, f"{len(sent)} packed tensors are broadcast at every step"
