from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import torch

from compat_patches.record import CannotCheck

from .conditions import assert_close, gpus, upstream, without

SIZE = 128


def device_guard() -> None:
    without("triton.device-guard", "mixtral-offloading.fast-kernel")
    _find_checkout()
    with gpus(2, launching=True) as real:
        tensors, want = _case(groups=2)
        out = _launcher()(SIZE // 2, *(tensor.to("cuda:1") for tensor in tensors))
        assert out.device == torch.device("cuda:1"), f"the output is on {out.device}"
        if real:
            assert_close(out, want, "the product on cuda:1")


def fast_kernel() -> None:
    _find_checkout()
    if not torch.cuda.is_available():
        raise CannotCheck("needs a GPU")
    tensors, want = _case(groups=1)
    assert_close(_launcher()(SIZE, *(tensor.cuda() for tensor in tensors)), want, "the product with one group")


def _find_checkout() -> None:
    """Reads the file first, because importing another project's `src` would run its code."""
    for root in (os.environ.get("MIXTRAL_OFFLOADING", "."), *sys.path):
        file = Path(root, "src", "triton_kernels.py")
        if file.is_file() and b"def triton_matmul4_transpose(" in file.read_bytes():
            sys.path.insert(0, root)
            return
    raise CannotCheck("needs a checkout of mixtral-offloading: run this in one, or set MIXTRAL_OFFLOADING to its path")


def _launcher() -> Any:
    return upstream("src.triton_kernels").triton_matmul4_transpose


def _case(groups: int) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    """The launcher's tensors, and their product."""
    torch.manual_seed(0)
    x, scales, zeros = torch.randn(5, SIZE).half(), torch.rand(groups, SIZE).half(), torch.rand(groups, SIZE).half()
    codes, group = torch.randint(0, 16, (SIZE, SIZE), dtype=torch.uint8), torch.arange(SIZE) % groups
    dense = (codes.float() - zeros[group].float()) * scales[group].float()
    return (x, codes[0::2] << 4 | codes[1::2], scales, zeros), x.float() @ dense.T
