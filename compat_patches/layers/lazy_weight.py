"""The `.weight` of a packed layer: a dense tensor that is expanded only if its values are read, and is read-only."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import is_alias_of, make_wrapper_subclass, tree_map_only, version_of, without_subclasses

_METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "stride", "is_contiguous", "layout", "is_sparse"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex", "is_quantized"),
    *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "requires_grad", "is_leaf", "grad", "grad_fn"),
}


class ReadOnlyWeight(RuntimeError):
    def __str__(self) -> str:
        return (
            "The weight of a packed layer is read-only, because the layer stores it quantized. Work on "
            "`weight.clone()`, or call `model.dequantize()` to get ordinary layers that can be changed."
        )


class LazyWeight(Tensor):
    """Knows its shape, dtype and device. Its values are made at the first use, and last as long as this object.

    A write would only reach that copy, so it raises. So does a write to a view, such as `weight.T` or `weight[0]`.
    """

    _is_hf_initialized = True  # or transformers would fill it with random values
    _expand: Callable[[], Tensor]
    _expanded: Tensor | None = None

    @staticmethod
    def of(expand: Callable[[], Tensor], shape: Sequence[int], **options: Any) -> LazyWeight:
        """`options` are the dtype, device and strides that `expand()` will have."""
        weight: LazyWeight = make_wrapper_subclass(LazyWeight, shape, **options)
        weight._expand = expand
        return weight

    def _dense(self) -> Tensor:
        if self._expanded is None:
            with torch.inference_mode(False):  # in which torch keeps no count of writes
                self._expanded = self._expand()
        return self._expanded

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__
        elif name in ("__set__", "requires_grad_"):
            value = [*args[1:], *kwargs.values(), True][0]
            if value is False or value is None:  # `requires_grad = False` and `grad = None` change nothing
                return args[0]
            raise ReadOnlyWeight
        if name in _METADATA:
            with without_subclasses():
                return function(*args, **kwargs)
        if name in ("data", "detach"):
            return args[0]
        return _call_on_values(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers that have switched `__torch_function__` off."""
        return _call_on_values(function, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._dense().__reduce_ex__(protocol)


def _call_on_values(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    read: list[tuple[LazyWeight, Tensor, int]] = []

    def values_of(weight: LazyWeight) -> Tensor:
        dense = weight._dense()
        read.append((weight, dense, version_of(dense)))
        return dense

    def read_only_if_view(result: Tensor) -> Tensor:
        if not any(is_alias_of(result, dense) for _, dense, _ in read):
            return result
        return LazyWeight.of(
            lambda: result, result.shape, strides=result.stride(), dtype=result.dtype, device=result.device
        )

    args, kwargs = tree_map_only(LazyWeight, values_of, (args, kwargs))
    results = function(*args, **kwargs)
    for weight, dense, version in read:
        if version_of(dense) != version:
            weight._expanded = None
            raise ReadOnlyWeight
    return tree_map_only(Tensor, read_only_if_view, results) if _holds_tensors(results) else results


def _holds_tensors(results: Any) -> bool:
    """Spares the result of `tolist()` a walk through each of its numbers."""
    first = results[0] if isinstance(results, (tuple, list)) and results else results
    return isinstance(first, Tensor)
