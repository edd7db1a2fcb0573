"""Has the names and signatures of mixtral-offloading's `triton_kernels`, and its fault: output on "cuda"."""

import torch

from tests.patches.doubling import plain

matmul2_kernel_transpose = matmul3_kernel_transpose = matmul4_kernel_transpose = plain


def triton_matmul2_transpose(groupsize, a, qweight, scales, zeros, bias=None):
    return _launch(a)


def triton_matmul3_transpose(groupsize, a, qweight, scales, zeros, N, bias=None):
    return _launch(a)


def triton_matmul4_transpose(groupsize, a, qweight, scales, zeros, bias=None):
    return _launch(a)


def _launch(a):
    out = torch.empty(a.shape, device="cuda")
    plain[(1,)](a, out, len(a), 32)
    return out
