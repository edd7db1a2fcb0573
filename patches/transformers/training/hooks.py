"""What `transformers.distributed-quantized` changes when transformers is imported."""

from __future__ import annotations

from types import ModuleType

import torch.distributed as dist
from torch.nn.parallel import distributed

from compat_patches.editor import Editor

from .collectives import lending_memory
from .ddp import sparing_packed_weights
from .saving import gathering_first


def install(module: ModuleType, editor: Editor) -> None:
    editor.wrap("PreTrainedModel.save_pretrained", gathering_first, ("self", "save_directory"))
    # From here, since `import torch` alone imports that module, and must not pay for ours.
    editor.of(distributed).wrap("DistributedDataParallel.__init__", sparing_packed_weights, ("self", "module"))
    if dist.is_available():
        editor.of(dist.distributed_c10d).wrap("_check_tensor_list", lending_memory, ("param",))
