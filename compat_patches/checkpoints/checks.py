"""What must hold of a quantized model, whoever loads it: no packed tensor dropped, and no weight left unloaded.

Each check yields its faults. A loader stops at the first, and the `check` command lists them all.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from ..engine.messages import printable
from .files import Checkpoint, first_of, packed_names, split_key

_COMPUTED = (".g_idx", ".inv_freq", ".position_ids", ".masked_bias")  # buffers that are right without being loaded


def refuse(*faults: str, kind: type[ValueError] = ValueError) -> None:
    """Raises the first, if there is one."""
    if faults:
        others = f" ({len(faults) - 1} more faults follow)" if len(faults) > 1 else ""
        raise kind(printable(faults[0]) + others)


@contextmanager
def refusals_of(name: object) -> Iterator[None]:
    """Says which model an error is about, and keeps the checkpoint's text in it from driving a terminal."""
    try:
        yield
    except (ValueError, OSError) as error:
        if error.args == (str(error),):  # else it has fields of its own
            about = f"Cannot load {name}: " if isinstance(error, ValueError) else ""
            error.args = (printable(about + str(error).removeprefix(about).replace("\n", " ")),)
        raise


def faults_of_fit(
    model: nn.Module,
    checkpoint: Checkpoint,
    names: dict[str, str],
    may_resize: bool = False,
    copied: Collection[str] = (),
) -> Iterator[str]:
    """Call on the empty model. `names` maps the checkpoint's keys to the model's.

    `may_resize` if the caller wants new values for a dense tensor whose shape differs. `copied` are the model's names
    for tensors that are filled from another layer's.
    """
    held, tensors, packed = model.state_dict(keep_vars=True), checkpoint.tensors, packed_keys(checkpoint, names)
    yield from faults_of_dropping(model, [key for key in packed if names[key] not in held])
    if absent := set(filter(_is_packed, held)) - {*names.values(), *copied}:
        yield f"the checkpoint lacks these packed tensors: {first_of(absent)}"
    for key, name in names.items():
        is_same_kind = name in held and name.endswith(key.rpartition(".")[2])
        if is_same_kind and held[name].shape != tensors[key].shape and (key in packed or not may_resize):
            yield (
                f"the config contradicts the tensors: {key} has shape {tuple(tensors[key].shape)}, "
                f"but the model needs {tuple(held[name].shape)}"
            )


def packed_keys(checkpoint: Checkpoint, keys: Iterable[str]) -> set[str]:
    return {key for key in keys if _is_packed(key) or (key.endswith(".B") and key[:-2] in checkpoint.packed_layers)}


def faults_of_gaps(unloaded: Iterable[str]) -> Iterator[str]:
    """Call with the names of the tensors that a load does not fill."""
    if random := [name for name in unloaded if not name.endswith(_COMPUTED)]:
        yield f"the checkpoint lacks these weights, which would be left random: {first_of(random)}"


def faults_of_dropping(model: nn.Module, keys: list[str]) -> Iterator[str]:
    if keys:
        kind = type(model).__name__
        yield f"{kind}, as its config describes it, has no place for these packed tensors: {first_of(keys)}"


def _is_packed(key: str) -> bool:
    """Any model may call a tensor `scale` or `zero`, as HQQ does. Without act-order, a layer needs no g_idx."""
    name = split_key(key)[1]
    return name in packed_names() and name not in ("scale", "zero", "weight") and not name.endswith("g_idx")
