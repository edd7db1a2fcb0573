from __future__ import annotations

import torch

from .conditions import assert_close, gpus, upstream


def device_guard() -> None:
    with gpus(2, launching=True) as real:
        kernel = upstream(f"{__package__}.doubling").plain
        x = torch.randn(20).to("cuda:1")
        out = torch.empty_like(x)
        kernel[(1,)](x, out, len(x), 32)
        assert torch.cuda.current_device() == 0, "the launch changed the current GPU"
        if real:
            assert_close(out, 2 * x, "the result on cuda:1")
