"""Tells FP8, int8, MXFP4 and NVFP4 apart by one layer's tensors, whichever tool wrote them. So a model may mix them.

The size of a block comes from the settings. The shapes cannot tell it, since the last block may be short.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...formats import Fp8Layout, Int8Layout, Layout, Mxfp4Layout, Nvfp4Layout
from ...formats.minifloats import E4M3, E8M0
from ...formats.storage import CODES, RowStorage
from .scheme import Block, LayerTensors, NoPlace

SCALES = ("weight_scale", "weight_scale_inv", "scale", "qscale_weight")  # all of which multiply
GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")  # the first divides, and the second multiplies
_PER_CHANNEL, _PER_TENSOR = (1, 0), (0, 0)


def row_storage(
    in_features: int, out_features: int, tensors: LayerTensors, blocks: Sequence[Block], usual_scales: str = SCALES[0]
) -> RowStorage:
    """`blocks` are those that the settings allow for this layer. If none fits, the check blames the first."""
    codes_name = CODES if CODES in tensors else "weight_packed"
    scales_name = next((name for name in SCALES if name in tensors), usual_scales)
    codes, scales = tensors.get(codes_name), tensors.get(scales_name)
    if codes is None:
        raise ValueError(f"its tensors are not those of FP8, int8 or FP4: {', '.join(sorted(tensors))}")
    names, sizes = [codes_name, scales_name], (in_features, out_features)
    if codes.dtype is torch.uint8 or (codes.dtype is torch.int8 and 2 * codes.shape[-1] == in_features):
        second = next((name for name in GLOBAL_SCALES if name in tensors), None)
        layouts = _fp4_layouts(sizes, scales, second, blocks)
        usual_second = GLOBAL_SCALES[codes_name == CODES]
        names += [second or usual_second] if isinstance(layouts[0], Nvfp4Layout) else []
    elif codes.dtype in (E4M3, torch.int8):
        kind = Fp8Layout if codes.dtype is E4M3 else Int8Layout
        layouts = [
            kind(8, *sizes, min(inputs or in_features, in_features), rows)
            for rows, inputs in (*blocks, _PER_CHANNEL, _PER_TENSOR)
        ]
    else:
        error = NoPlace if "float4" in str(codes.dtype) else ValueError  # transformers reads that, and misreads e5m2
        raise error(f"{codes_name} is {codes.dtype}, and the only 8-bit types that are read are {E4M3} and int8")
    layout = next((each for each in layouts if scales is not None and _fits(each, scales)), layouts[0])
    return RowStorage(layout, tuple(names), () if scales is None else tuple(scales.shape))


def _fp4_layouts(
    sizes: tuple[int, int], scales: Tensor | None, second: str | None, blocks: Sequence[Block]
) -> list[Layout]:
    if second is not None or (scales is not None and scales.dtype is E4M3):
        groups = [inputs for rows, inputs in blocks if rows == 1 and inputs]
        return [Nvfp4Layout(4, *sizes, size, int(second == GLOBAL_SCALES[0])) for size in (16, *groups)]
    if scales is not None and scales.dtype not in E8M0:
        raise NoPlace(f"its 4-bit floats have scales of {scales.dtype}, which is neither MXFP4 nor NVFP4")
    return [Mxfp4Layout(4, *sizes, 32)]


def _fits(layout: Layout, scales: Tensor) -> bool:
    needed, given = layout.tensor_specs()["scales"].shape, scales.shape
    return [size for size in needed if size != 1] == [size for size in given if size != 1]
