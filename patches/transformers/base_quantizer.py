"""What our loader and our GPTQ solver both tell transformers about the packed model that they make."""

from __future__ import annotations

from typing import Any

import torch
from transformers.quantizers.base import HfQuantizer


class BaseQuantizer(HfQuantizer):
    @property
    def is_trainable(self) -> bool:
        return True

    def is_serializable(self, safe_serialization: bool | None = None) -> bool:
        return True

    def update_dtype(self, dtype: Any) -> Any:
        return dtype or torch.float16

    update_torch_dtype = update_dtype  # its name before transformers 4.56
