from compat_patches.formats import FORMATS, PackedWeight
from compat_patches.layers.functional import dense_weight, quantized_linear


def packed(weight, bias=None):
    """The oracle's weight as the product takes it."""
    name, *sizes, zero_offset = weight.layout
    tensors = {name: getattr(weight, name) for name in ("qweight", "scales", "zeros", "g_idx")}
    layout = FORMATS[name](*sizes, *[zero_offset] * (name == "gptq"))
    return PackedWeight(layout, {name: tensor for name, tensor in tensors.items() if tensor is not None}, bias)


def linear(x, weight, bias=None):
    return quantized_linear(x, packed(weight, bias))


def expand(weight, dtype):
    return dense_weight(packed(weight), dtype)
