from compat_patches.kernels.layouts import Layout
from compat_patches.layers.linear import dense_weight, quantized_linear


def linear(x, weight, bias=None):
    return quantized_linear(x, Layout(*weight.layout), *weight[1:5], bias)


def expand(weight, dtype):
    return dense_weight(Layout(*weight.layout), *weight[1:5], dtype)
