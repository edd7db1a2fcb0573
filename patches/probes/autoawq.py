from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from compat_patches.record import CannotCheck

from .conditions import Extension, assert_close, best_device, gpus, upstream, without
from .tiny import GROUP_SIZE, quantize

K, N = 256, 128


def device_guard() -> None:
    without("triton.device-guard", "autoawq.fast-kernel")
    if not _has_triton_kernels():
        return
    launchers, (layer, dense), x = upstream("awq.modules.triton.gemm"), _gemm_layer(), torch.randn(8, K).half()
    with gpus(2, launching=True) as real:
        packed = [tensor.to("cuda:1") for tensor in (layer.qweight, layer.scales, layer.qzeros)]
        weight = launchers.awq_dequantize_triton(*packed)
        if real:  # the second kernel takes seconds to compile, and stand-ins compute nothing
            assert_close(weight, dense.T, "the weight on cuda:1")
            product = launchers.awq_gemm_triton(x.to("cuda:1"), *packed, split_k_iters=8)
            assert_close(product, x.float() @ dense.T, "the product on cuda:1")


def native_device_guard() -> None:
    gemv = upstream("awq.modules.linear.gemv")
    with gpus(2):
        extension = _replace_extension(gemv)
        layer = gemv.WQLinear_GEMV(4, 128, K, N, False, "cuda:1")
        layer(torch.ones(1, 1, K, dtype=torch.float16, device="cuda:1"))
        assert extension.current_devices == [1], "awq_ext is given tensors on cuda:1 while cuda:0 is current"


def empty_input() -> None:
    without("autoawq.fast-kernel")
    gemm, (layer, _) = upstream("awq.modules.linear.gemm"), _gemm_layer()
    with gpus(1):
        rows = []
        if _has_triton_kernels():
            vars(gemm).update(awq_ext=None, TRITON_AVAILABLE=True)  # as on a GPU without the extension
        else:
            rows = _replace_extension(gemm).rows
        out = layer.to("cuda:0")(torch.empty(1, 0, K, dtype=torch.float16, device="cuda:0"))
        assert not rows, "awq_ext is asked to launch a kernel for no rows"
        assert out.shape == (1, 0, N), f"the output's shape is {tuple(out.shape)}"


def strided_input() -> None:
    without("autoawq.fast-kernel")
    gemm, (layer, _), given = upstream("awq.modules.linear.gemm"), _gemm_layer(), []

    def multiply(x: torch.Tensor, *_: Any) -> torch.Tensor:
        given.append(x)
        return x.new_empty(*x.shape[:-1], N)

    vars(gemm)["WQLinearMMFunction"] = SimpleNamespace(apply=multiply)
    layer.to("meta")(torch.empty(3, 5, K, dtype=torch.float16, device="meta")[:, -1:])
    assert given[0].is_contiguous(), "the kernel gets an input that is not contiguous"


def fast_kernel() -> None:
    """On a GPU upstream misreads the last token of each sequence. On the CPU it does not run."""
    without("autoawq.strided-input")
    device = best_device()
    if device != "cpu" and getattr(upstream("awq.modules.linear.gemm"), "awq_ext", None) is not None:
        raise CannotCheck("without the patch, awq_ext serves these layers here")
    (layer, dense), hidden = _gemm_layer(), torch.randn(3, 5, K).half()
    out = layer.to(device)(hidden.to(device)[:, -1:])
    assert_close(out, hidden[:, -1:].float() @ dense.T, "the product for an input that is not contiguous")


def _has_triton_kernels() -> bool:
    return Path(upstream("awq").__file__).with_name("modules").joinpath("triton").is_dir()


def _gemm_layer() -> tuple[Any, torch.Tensor]:
    """With the [N, K] weight that it stands for."""
    torch.manual_seed(0)
    tensors, dense = quantize(0.1 * torch.randn(N, K), "awq")
    layer = upstream("awq.modules.linear.gemm").WQLinear_GEMM(4, GROUP_SIZE, K, N, False, "cpu")
    layer.load_state_dict(tensors)
    return layer.eval(), dense


def _replace_extension(module: Any) -> Extension:
    extension = Extension("awq_ext", N)
    vars(module).update(awq_ext=extension, AWQ_INSTALLED=True)
    return extension
