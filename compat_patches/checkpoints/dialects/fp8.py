"""The settings of transformers' own methods for small floats: `fp8`, `mxfp8`, `fbgemm_fp8` and `mxfp4`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

from ...formats.storage import CODES, Storage
from .known_settings import OF_NO_EFFECT, ROTATIONS, names
from .row_formats import row_storage
from .scheme import Block, LayerTensors, Scheme

# One list serves these dialects and ModelOpt's, since a tool carries along the settings of the model that it was given.
KNOWN = OF_NO_EFFECT | names(
    "quant_method weight_block_size fmt quant_algo moe_quant_algo quantized_layers group_size quantization",
    # The tensors show these: which layers are quantized, to what type, and how finely.
    "modules_to_not_convert modules_to_convert ignored_layers ignore exclude_modules config_groups extra_config",
    "scale_fmt expert_dtype store_dtype qformat_weight use_mxfp8 is_checkpoint_fp8_serialized weight_per_tensor",
    "quant_type bits data_type sym",
    # These round activations or the KV cache, which are left as they are.
    "activation_scheme activation_scale_ub act_bits act_per_tensor kv_cache_scheme kv_cache_quant_algo",
    "kv_cache_quantized_layers kv_cache_deployment_supported static_kv_dtype static_attention_dtype",
    # Who wrote it, and how it is to be loaded.
    "producer provider quant_library export dequantize",
)


class RowScheme(Scheme):
    """The tensors say what format each layer has. The settings add only the size of a block."""

    codes_name, library = CODES, "transformers"
    tensor_names: ClassVar = {"codes": CODES, "scales": "weight_scale"}
    default_block: ClassVar[Block | None] = None

    def faults(self) -> Iterator[str]:
        yield from self._unknown(self.values, KNOWN | ROTATIONS)
        for key in filter(self.values.get, sorted(ROTATIONS)):
            yield self._fault(key, self.values[key], "and a rotation of the activations is not supported")
        if "e4m3" not in str(self.values.get("fmt") or "e4m3").lower():
            yield self._fault("fmt", self.values["fmt"], "and e4m3 is the only kind of FP8 that is supported")
        if self._block is not None:
            yield from self._block_faults("weight_block_size", self._block)

    @property
    def packing(self) -> str:
        return "blocks of {} by {}".format(*self._block) if isinstance(self._block, (list, tuple)) else self.method

    @property
    def writer(self) -> str:
        return ""

    def blocks(self, layer: str) -> list[Block]:
        return [] if self._block is None else [tuple(self._block)]

    def storage(self, layer: str, in_features: int, out_features: int, tensors: LayerTensors) -> Storage:
        return row_storage(in_features, out_features, tensors, self.blocks(layer), self.tensor_names["scales"])

    @property
    def _block(self) -> Any:
        return self.values.get("weight_block_size", self.default_block)


class Fp8Scheme(RowScheme):
    method, title = "fp8", "FP8"
    tensor_names: ClassVar = {"codes": CODES, "scales": "weight_scale_inv"}
    default_block = (128, 128)

    @property
    def rounds_activations(self) -> bool:
        return True


class Mxfp8Scheme(Fp8Scheme):
    method, title = "mxfp8", "MXFP8"
    default_block = (1, 32)


class FbgemmScheme(RowScheme):
    method, title, library = "fbgemm_fp8", "FBGEMM's FP8", "fbgemm_gpu"

    @property
    def rounds_activations(self) -> bool:
        return True


class Mxfp4Scheme(RowScheme):
    method, title = "mxfp4", "MXFP4"
