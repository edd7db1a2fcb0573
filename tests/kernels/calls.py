from compat_patches.formats import FORMATS, PackedWeight
from compat_patches.layers.functional import dense_weight, quantized_linear


def packed(weight, bias=None):
    """The oracle's weight as the product takes it."""
    name, *sizes, zero_offset = weight.layout
    return PackedWeight(FORMATS[name](*sizes, *[zero_offset] * (name == "gptq")), *weight[1:5], bias)


def linear(x, weight, bias=None):
    return quantized_linear(x, packed(weight, bias))


def expand(weight, dtype):
    return dense_weight(packed(weight), dtype)
