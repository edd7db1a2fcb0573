"""The buffer of a packed layer, where the kernels hold that tensor in another form than the checkpoint does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats.form import AS_STORED
from ..torch_internals import (
    make_wrapper_subclass,
    no_torch_function,
    rebuild_on_device,
    tree_flatten,
    tree_map,
    tree_map_only,
)
from .held import Cell, Held, alias, note_change, storage_slice

_SET_DATA: Any = Tensor.data.__set__  # type: ignore[attr-defined]


class _Fields(Tensor):
    """Apart, since tools that copy a tensor take its `__dict__` and its own class's slots along."""

    __slots__ = ("_on_loan", "_stored_as", "cell", "whole")

    cell: Cell
    whole: Cell | None  # the same, unless this is a view of another shape or dtype
    _stored_as: tuple[torch.Size, torch.dtype]  # of the whole
    _on_loan: Any  # keeps alive the memory that an address was taken of. Unset before that


class StoredTensor(_Fields):
    """Has the checkpoint's shape, dtype and values, and no memory of its own. No kernel ever gets one.

    a read                          makes a passing copy in the checkpoint's form
    a write                         changes such a copy, and transforms it back into the cell
    a view, `.data`, `detach()`     is another `StoredTensor` of the same cell
    `numpy()`, `chunk()`, ...       put the cell itself into the checkpoint's form, and lend out its memory
    """

    __slots__ = ()
    __torch_function__ = no_torch_function

    @staticmethod
    def over(cell: Cell, shape: Sequence[int], dtype: torch.dtype) -> StoredTensor:
        return _wrapper(cell, (torch.Size(shape), dtype), shape, dtype)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, `reshape`, `to` and their like arrive whole, and may or may not make a view.
        if function.is_view and (result := function.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if function.is_view and isinstance(args[0], cls):
            return args[0]._viewed(function, args[1:], kwargs)
        if torch.Tag.inplace_view in function.tags:
            raise RuntimeError(f"{function} would change the shape or the memory of a packed layer's tensor in place.")
        if function.namespace == "aten" or str(function) == "c10d.broadcast_.default":
            return _read_and_write(function, args, kwargs)
        args, kwargs = tree_map_only(cls, cls.lend, (args, kwargs))  # it may write later, or without saying so
        return function(*args, **kwargs)

    def _viewed(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def wrap(view: Tensor) -> StoredTensor:
            return _wrapper(self.cell, self._stored_as, view.shape, view.dtype, view.stride(), view.storage_offset())

        if function is torch.ops.aten.detach.default:  # as `state_dict()` does to each
            return wrap(self)
        if function.overloadpacket.__name__.startswith(("split", "unbind")):
            # The pieces may go to `scatter`, which takes their addresses behind the dispatcher's back.
            return function(self.lend(), *args, **kwargs)
        empty = torch.empty(self._stored_as[0], dtype=self._stored_as[1], device="meta")
        return tree_map_only(Tensor, wrap, function(self._within(empty), *args, **kwargs))

    def _within(self, stored: Tensor) -> Tensor:
        return stored if self.whole else alias(stored, self, int(self.storage_offset()))

    def values_now(self) -> Tensor:
        """An ordinary tensor, for reading only."""
        return self._within(self.cell.held.stored())

    def lend(self) -> Tensor:
        """An ordinary tensor over the layer's own memory. Until it dies, the layer may run on a slower kernel."""
        return self._within(self.cell.lend())

    # What torch does without its dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, StoredTensor):
            value = StoredTensor.over(Cell(Held.of(value.detach())), value.shape, value.dtype)
        _SET_DATA(self, value)
        self.cell, self.whole, self._stored_as = value.cell, value.whole, value._stored_as
        note_change()
        if hasattr(self, "_on_loan"):
            del self._on_loan

    def data_ptr(self) -> int:
        """An address has no lifetime. On the CPU the loan lasts as long as this tensor.

        On a GPU it ends at the layer's next call, since accelerate asks every buffer for its address.
        """
        lent = self.lend()
        self._on_loan = getattr(self, "_on_loan", lent if lent.is_cpu else None)
        return lent.data_ptr()

    def untyped_storage(self) -> Any:
        """Savers and torch.compile ask only for its size and identity, so it is one that torch refuses to read.

        A caller that has just taken the address means to read it, and gets the memory that is on loan.
        """
        if hasattr(self, "_on_loan") and self.cell.held.form == AS_STORED:
            if not isinstance(self._on_loan, torch.UntypedStorage):  # some know it by its id, so it must be kept
                self._on_loan = storage_slice(self.cell.lend())  # and torch.compile wants it not to be that of `held`
            return self._on_loan
        storage, cell = super().untyped_storage(), self.cell
        vars(storage).update(
            data_ptr=lambda: cell.held.tensor.untyped_storage().data_ptr(),
            copy_=lambda *args, **kwargs: cell.lend().untyped_storage().copy_(*args, **kwargs),
        )
        return storage

    def storage(self) -> Any:
        return self.lend().storage()

    def numpy(self, *, force: bool = False) -> Any:
        return (self.lend() if self.is_cpu else self.values_now()).numpy(force=force)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.lend().__dlpack__(*args, **kwargs)

    def share_memory_(self) -> Tensor:
        if self.is_cpu:
            self.lend().share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.cell.held.tensor.is_shared())

    def tolist(self) -> Any:
        return self.values_now().tolist()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"StoredTensor(shape={tuple(self.shape)})" if type(self.held) is not Tensor else repr(self.values_now())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As an ordinary tensor. pickle keeps them all until it ends, so a GPU's wait on the host."""
        if self.is_cuda and rebuild_on_device:
            return rebuild_on_device, (self.values_now().cpu(), self.dtype, str(self.device), False)
        return self.values_now().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self.cell) not in memo:
            held = self.cell.held
            with torch.inference_mode(False):
                order = None if held.order is None else held.order.clone()
                memo[id(self.cell)] = Cell(Held.of(held.tensor.clone(), held.form, order))
        return _wrapper(memo[id(self.cell)], *self._description())

    def _description(self) -> tuple[Any, ...]:
        return self._stored_as, self.shape, self.dtype, self.stride(), self.storage_offset()

    # What torch.compile needs in order to see through it.

    @property
    def held(self) -> Tensor:
        return self.cell.held.tensor

    @property
    def order(self) -> Tensor | None:
        return self.cell.held.order

    @property
    def form_key(self) -> str:
        return self.whole.held.key if self.whole else ""

    @property
    def is_sorted(self) -> bool:
        return self.cell.held.is_sorted

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        held = self.cell.held
        return ["held", "order"] if held.is_sorted else ["held"], (held.form, self._description())

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: Any, *_: Any) -> StoredTensor:
        form, description = context
        return _wrapper(Cell(Held.of(tensors["held"], form, tensors.get("order"))), *description)


def _wrapper(
    cell: Cell,
    stored_as: tuple[torch.Size, torch.dtype],
    shape: Sequence[int],
    dtype: torch.dtype,
    strides: Sequence[int] | None = None,
    offset: Any = None,
) -> StoredTensor:
    with torch.inference_mode(False):  # or it could not be a view of one that was made outside
        tensor: StoredTensor = make_wrapper_subclass(
            StoredTensor, shape, strides, offset, dtype=dtype, device=cell.held.tensor.device
        )
    is_whole = (tensor.shape, dtype) == stored_as and tensor.is_contiguous()
    tensor.cell, tensor.whole, tensor._stored_as = cell, cell if is_whole else None, stored_as
    return tensor


def _read_and_write(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    stored: dict[Cell, Tensor] = {}  # one copy for all views of a cell
    given: list[tuple[Tensor, StoredTensor]] = []

    def values_of(tensor: StoredTensor) -> Tensor:
        if tensor.cell not in stored:
            stored[tensor.cell] = tensor.cell.held.stored()
        given.append((tensor._within(stored[tensor.cell]), tensor))
        return given[-1][0]

    plain_args, plain_kwargs = tree_map_only(StoredTensor, values_of, (args, kwargs))
    written = [each for each in _written_by(function, args, kwargs) if isinstance(each, StoredTensor)]
    if not written:
        return function(*plain_args, **plain_kwargs)
    with torch.inference_mode():  # in which any tensor may be written to
        result = function(*plain_args, **plain_kwargs)
    if function.namespace == "c10d" and result[1] is not None:
        result[1].wait()
    if any(plain.shape != tensor.shape for plain, tensor in given):
        raise RuntimeError(f"{function} would change the shape of a packed layer's tensor.")
    for cell in {tensor.cell for tensor in written}:
        if cell.held.form != AS_STORED or stored[cell] is not cell.held.tensor:
            cell.write(stored[cell])
    originals = {id(plain): tensor for plain, tensor in given}
    return tree_map(lambda value: originals.get(id(value), value), result)


def _written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if function.namespace == "c10d":  # whose schemas do not tell
        return list(args[0])
    declared = function._schema.arguments
    values = {**dict(zip([each.name for each in declared], args)), **kwargs}
    return tree_flatten([values.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])[0]
