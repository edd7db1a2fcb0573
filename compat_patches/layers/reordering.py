"""Lets a linear layer hold its codes in the order that is fastest where it runs, in place of the checkpoint's.

`qweight` then has another meaning, and `input_order` replaces the `g_idx` of act-order. `state_dict()` and
`load_state_dict()` translate. On a GPU the order changes at once. On the CPU it changes at the first call, because a
model that is loaded there is often on its way to a GPU.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.settings import active
from ..formats import Layout, PackedWeight
from ..kernels.forms import faster_form, is_tied_to_this_cpu, original_form
from .binding import BINDING
from .tracing import is_capturing, is_eager

_lock = threading.RLock()  # threads may make their first calls of one model together


class Reordering(nn.Module):
    """Mixed into a `PackedModule`, ahead of anything else that translates its state."""

    layout: Layout
    awaits_reordering = False
    _may_reorder = _may_sort = False
    _g_idx_type = torch.int32
    _held: Callable[[Tensor | None], PackedWeight]

    def allow_reordering(self, may_sort: bool = True) -> None:
        """`may_sort` is false for an expert, since the grouped kernel gives all experts their inputs in one order."""
        self._may_reorder, self._may_sort, self.awaits_reordering = True, may_sort, True
        self._reorder_on_a_gpu()

    def forbid_reordering(self) -> None:
        """Gives the layer the tensors that it was loaded with, for good."""
        self._may_reorder = False
        self._restore()

    def reorder_before(self, x: Tensor) -> None:
        """Not in a trace. Nor for training on the CPU, which gains nothing from it."""
        if type(x) is Tensor and is_eager(x):
            is_training = torch.is_grad_enabled() and (self.training or x.requires_grad)
            if x.is_cuda or not is_training:
                self._reorder()

    def _reorder(self) -> None:
        with _lock, torch.inference_mode(False), torch.no_grad():
            weight = self._held(None)
            if not self.awaits_reordering or is_capturing(weight.qweight):
                return
            if not (self._is_offloaded() or weight.qweight.is_meta):
                original = original_form(weight) if self.layout.reorders else weight
                if (faster := faster_form(original, active.kernels, self._may_sort)) is not None:
                    self._exchange(faster)
            self.awaits_reordering = False

    def _reorder_on_a_gpu(self) -> None:
        if self.awaits_reordering and self._held(None).qweight.is_cuda:
            self.awaits_reordering = not self.layout.reorders
            self._reorder()

    def _is_offloaded(self) -> bool:
        """Whether accelerate puts the checkpoint's tensors into the layer for each call."""
        return "_hf_hook" in self.__dict__ and _offloads(self._hf_hook)

    def _restore(self) -> None:
        if self.layout.reorders:
            with torch.inference_mode(False):
                self._exchange(original_form(self._held(None)))
        self.awaits_reordering = self._may_reorder

    def _exchange(self, weight: PackedWeight) -> None:
        """The buffers keep their sequence, which is that of `state_dict()`."""
        old, new = (layout.tensor_names.get("g_idx", "") for layout in (self.layout, weight.layout))
        buffers = {**self._buffers, "qweight": weight.qweight}
        if weight.g_idx is None:  # a `g_idx` without act-order stays where it is
            buffers.pop("input_order", None)
            buffers.update({new: None} if weight.layout.reorders else {})
        else:
            if old == "g_idx":
                self._g_idx_type = self.get_buffer(old).dtype
            buffers = {new if name == old else name: tensor for name, tensor in buffers.items()}
            buffers[new] = weight.g_idx.to(self._g_idx_type) if new == "g_idx" else weight.g_idx
        self._buffers.clear()
        self._buffers.update(buffers)
        self.layout, vars(self)[BINDING] = weight.layout, None

    def _copy_holding(self, weight: PackedWeight) -> Reordering:
        """A shallow one."""
        layer = object.__new__(type(self))
        vars(layer).update(vars(self), _buffers=self._buffers.copy())
        layer._exchange(weight)
        return layer

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """`to` comes through here."""
        if not self._may_reorder:
            return super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        before = self._held(None).device
        super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        if self._held(None).device.type != before.type:
            if is_tied_to_this_cpu(self.layout) or not self._may_sort:
                self._restore()
            self.awaits_reordering = True
            self._reorder_on_a_gpu()
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle may be read on another CPU."""
        layer = self
        if is_tied_to_this_cpu(self.layout):
            layer = self._copy_holding(original_form(self._held(None)))
            layer.awaits_reordering = True
        return super(Reordering, layer).__getstate__()  # type: ignore[no-any-return,no-untyped-call]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_old_forward" and self._may_reorder:  # accelerate adds a hook, which may offload `state_dict()`
            self._restore()
        elif name in ("qweight", "g_idx") and is_tied_to_this_cpu(self.layout):
            if getattr(value, "dtype", None) is not torch.uint8:  # so it is in the checkpoint's form
                self._restore()
        elif name in ("qweight", "g_idx") and self.layout.reorders and not self._holds_same(name, value):
            raise AttributeError("This layer has reordered its codes, so give it new tensors with `load_state_dict`.")
        super().__setattr__(name, value)

    def _holds_same(self, name: str, value: Any) -> bool:
        """A copy of the layer's own tensor has its order. Of any other, nobody can tell."""
        own = self._buffers.get(name)
        return own is not None and isinstance(value, Tensor) and torch.equal(own, value.to(own.device))

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """What is translated goes to the host, or the GPU would hold the model twice."""
        if not self.layout.reorders:
            super()._save_to_state_dict(destination, prefix, keep_vars)
            return
        tensors: dict[str, Tensor] = {}
        self._copy_holding(original_form(self._held(None)))._save_to_state_dict(tensors, prefix, keep_vars)
        own = {tensor.data_ptr() for tensor in (*self.buffers(), *self.parameters())}
        destination.update({name: t if t.data_ptr() in own else t.cpu() for name, t in tensors.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        before = self._held(None) if self.layout.reorders else None
        if before is not None and not any(key.startswith(prefix) for key in state_dict):
            # As when an adapter is loaded. Only the missing names are wanted, so the codes need no translation.
            layout = self.layout.original()
            words = before.qweight.new_empty(layout.tensor_specs()["qweight"].shape, dtype=torch.int32)
            stand_in = self._copy_holding(before._replace(layout=layout, qweight=words))
            stand_in._load_from_state_dict(state_dict, prefix, *args, **kwargs)
            return
        self._restore()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if before is not None and before.qweight.is_cuda:
            self._reorder_into(before)

    def _reorder_into(self, before: PackedWeight) -> None:
        """After a load. The codes return to their old addresses if they can, because a CUDA graph may read those."""
        scales = self._held(None).scales
        for name in ("qweight", "g_idx"):  # `assign=True` would leave them on the host, where `state_dict()` put them
            self._buffers[name] = self.get_buffer(name).to(scales.device)
        self._reorder_on_a_gpu()
        if self.layout == before.layout and scales is before.scales and before.g_idx is not None:
            before.qweight.copy_(self.get_buffer("qweight"))
            before.g_idx.copy_(self.get_buffer("input_order"))
            self._buffers.update(qweight=before.qweight, input_order=before.g_idx)


def _offloads(hook: object) -> bool:
    """accelerate's `SequentialHook` holds several others."""
    return bool(getattr(hook, "offload", False)) or any(map(_offloads, getattr(hook, "hooks", ())))
