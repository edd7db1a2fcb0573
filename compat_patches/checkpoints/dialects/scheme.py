"""What every dialect answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor

from ...formats.storage import Storage

LayerTensors = Mapping[str, Tensor]  # by their names within the layer, such as `qweight`
Block = tuple[int, int]  # how many outputs and inputs share a scale. 0 is all of them
_UNKNOWN = "which is a setting that compat_patches does not know. If it does not change the arithmetic, remove it"


class NoPlace(ValueError):
    """The tensors may be sound, but none of our layers can hold them."""


class Scheme(ABC):
    """One checkpoint's quantization settings. `values` is what its config.json should say.

    Three questions decide who loads it, in this order: `out_of_scope`, `faults` and `unsupported`.
    The other methods may assume that there are no faults.
    """

    method: ClassVar[str]  # the `quant_method`
    title: ClassVar[str]
    tensor_names: ClassVar[Mapping[str, str]]  # a field of `PackedWeight` -> what these checkpoints call it
    codes_name: ClassVar[str]  # what they call the tensor that holds the codes
    library: ClassVar[str]  # the module that wrote them, and that transformers' own loader needs
    kept_files: ClassVar[tuple[str, ...]] = ()  # of settings that other engines read, and that a save writes again

    def __init__(self, values: Mapping[str, Any], file_of: Mapping[str, str] | None = None) -> None:
        """`file_of` names the file of each setting that does not come from config.json."""
        self.values = {**values, "quant_method": self.method}
        self._file_of = file_of or {}

    @staticmethod
    def recognises(values: Mapping[str, Any]) -> bool:
        """For the oldest files, which do not name their method."""
        return False

    @classmethod
    def is_packed_layer(cls, tensors: LayerTensors) -> bool:
        """Words of codes are integers: a dense model is free to give a tensor of floats the same name."""
        codes = tensors.get(cls.codes_name)
        return codes is not None and (codes.element_size() == 1 or not codes.is_floating_point())

    def out_of_scope(self) -> str | None:
        """Why this is no model of packed weights of a kind that we read. It is then not ours to judge."""
        return None

    @abstractmethod
    def faults(self) -> Iterator[str]:
        """The settings that are malformed, or that would be ignored whichever loader ran."""

    def unsupported(self) -> str | None:
        """What we cannot read, though the method's own library may."""
        return None

    @property
    @abstractmethod
    def packing(self) -> str:
        """The settings' own word for how the weights are stored."""

    @property
    @abstractmethod
    def writer(self) -> str:
        """The tool that wrote the checkpoint, as far as the settings tell."""

    @abstractmethod
    def storage(self, layer: str, in_features: int, out_features: int, tensors: LayerTensors) -> Storage: ...

    def blocks(self, layer: str) -> list[Block]:
        """Those that the settings allow for this layer, if it is of FP8, int8 or FP4. The likeliest comes first."""
        return []

    @property
    def rounds_activations(self) -> bool:
        """Whether the settings quantize activations or the KV cache too, which our layers leave undone."""
        return False

    def has_act_order(self, layer: str) -> bool:
        """Whether the layer cannot be read without its `g_idx`."""
        return False

    def says_dense(self, layer: str) -> bool:
        """Whether the settings exempt this layer from quantization. Only transformers' loader goes by that."""
        return False

    def has_wrapped_zeros(self, layer: str, tensors: LayerTensors) -> bool:
        """Whether a zero point of 0 was stored less one, as a field of all ones."""
        return False

    def peculiarity(self, layer: str, tensors: LayerTensors) -> str | None:
        """How the layer departs from what its settings say, so that a loader that trusts them would misread it."""
        return None

    @property
    def cuts_gate_up_in_halves(self) -> bool:
        """Whether `gate_proj` is the first half of a fused `gate_up_proj`, even if the model interleaves the two."""
        return False

    @property
    def base_names(self) -> list[str]:
        """What the tool may have called the weights' file, if not by transformers' names."""
        return []

    @property
    def preferred_files(self) -> list[str]:
        """The weights' files that the method's own library would load before those of transformers' names."""
        return []

    @property
    def is_packing_certain(self) -> bool:
        """False if a settings file could have the same tensors read in another way."""
        return True

    def is_borne_out_by(self, layer: str, tensors: LayerTensors) -> bool:
        """Whether the layer's values suit this packing. It is asked only where that is in doubt."""
        return True

    def _fault(self, path: str, value: object, complaint: str) -> str:
        """`path` leads to the setting through any that it is nested in, with dots between."""
        file = self._file_of.get(path.partition(".")[0], "config.json")
        shown = repr(value) if len(repr(value)) < 60 else f"{value!r:.56} ..."
        return f"{path} is {shown} in {file}, {complaint}"

    def _unknown(self, values: Mapping[str, Any], known: Collection[str], within: str = "") -> Iterator[str]:
        """A setting that is null, false or empty turns nothing on, and a release's number is no setting."""
        for key, value in values.items():
            if value and key not in known and not key.startswith("_") and not key.endswith("_version"):
                yield self._fault(within + key, value, _UNKNOWN)

    def _group_size_faults(self, path: str, size: object) -> Iterator[str]:
        if type(size) is not int or (size < 1 and size != -1):
            yield self._fault(path, size, "but must be a positive whole number or -1")

    def _block_faults(self, path: str, block: object) -> Iterator[str]:
        if not isinstance(block, (list, tuple)) or [type(size) is int and size > 0 for size in block] != [True, True]:
            yield self._fault(path, block, "but must be two positive whole numbers")


def is_table(value: object) -> bool:
    """Whether a setting maps names to sets of settings."""
    return isinstance(value, Mapping) and all(isinstance(entry, Mapping) for entry in value.values())
