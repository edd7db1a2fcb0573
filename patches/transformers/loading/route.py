"""Chooses the loader for one call of `from_pretrained`, from the settings and the tensors.

A dense model, and a method that is not ours, go to transformers, and the result is checked. Ours takes the rest, unless
the caller asks for upstream's kernels or we have none for the accelerator. Either loader may then relieve the other.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from compat_patches.checkpoints.checks import refusals_of, refuse
from compat_patches.checkpoints.dialects import DIALECTS, NoPlace
from compat_patches.checkpoints.settings import method_of
from compat_patches.checkpoints.source import CONFIG, Source
from compat_patches.editor import Function
from compat_patches.engine.messages import latest_note, note, summary_of

from ..._shared.export import dequantize_model
from ..._shared.hub import HubSource, require_base_in_reach, source_for
from ..._shared.kernel_choice import back_end_is_named
from ..._shared.scoped import setting
from .attempt import Attempt, PackedAttempt
from .found import Found, NotOurs, find_packed
from .parallel import parallel_obstacle, parallel_option
from .quantizer import PackedQuantizer
from .upstream import (
    BY_A_LIBRARY,
    asks_for_dense,
    library_that_loads,
    misreading,
    missing_requirement,
    named_back_end,
    why_no_fallback,
    wish_for_upstream,
)

_OUT_OF_MEMORY = (MemoryError, torch.cuda.OutOfMemoryError)


class _IsPacked(Exception):
    """Stops a load that took the model to be dense."""


def route(load: Function, name: Any, options: dict[str, Any]) -> Any:
    """`load(**options)` is transformers' `from_pretrained` for this name."""
    source = source_for(name, options)
    with refusals_of(name):
        found = find_packed(source, may_guess=True)
    if isinstance(found, NotOurs) and not found.settings:
        dense_options = {**options, **_same_commit(source, found.source, must_bind=False)}
        if found.is_certain:
            return Attempt(dense_options, {}).run(load)
        source = source_for(name, options) if source.failure else source
        loaded, packed = _load_if_dense(load, source, dense_options, has_failed=found.source.failure is not None)
        if packed is None:
            return loaded
        found = packed

    adapter = (options.get("adapter_kwargs") or {}).get("_adapter_model_path")
    with refusals_of(found.source.name):
        require_base_in_reach(adapter or name, found.source.name)
        if isinstance(found, Found):
            refuse(*found.faults_of_settings())
            found = found.with_weights()
            refuse(*found.faults_of_values())
            options = {**options, **_same_commit(source, found.source, must_bind=not adapter)}
            return _load_packed(load, found, _after_downloading(found, options))
        with suppress(OSError):
            found.source.find(CONFIG)  # which settles the commit
    return Attempt({**options, **_same_commit(source, found.source, must_bind=not adapter)}, found.settings).run(load)


def why_not_upstream(found: Found) -> str | None:
    """None if transformers' own loader is to go first."""
    scheme = found.scheme
    if obstacle_to_ours(found):
        return missing_requirement(scheme.method)
    if _is_to_be_dense(found):
        return "quantization_config asks for dense weights, and it may leave experts random"
    if not wish_for_upstream(scheme.method, found.declared, found.source.options):
        return "its layers would not run on our kernels"
    if (option := parallel_option(found.source.options)) and scheme.library != "transformers":
        return f"it would not shard the packed layers as {option} asks"
    return missing_requirement(scheme.method) or misreading(scheme, found.declared, found.checkpoint)


def why_upstream(found: Found) -> str | None:
    """Where it goes first."""
    return obstacle_to_ours(found) or wish_for_upstream(found.scheme.method, found.declared, found.source.options)


def obstacle_to_ours(found: Found) -> str | None:
    obstacle = found.scheme.unsupported() or parallel_obstacle(found.source.options)
    return obstacle and f"{obstacle}, which compat_patches does not support"


def faults_of_route(found: Found, reason: str) -> Iterator[str]:
    """Why our loader cannot take what transformers' cannot either, for this `reason`."""
    scheme, requested = found.scheme, found.requested
    if obstacle := obstacle_to_ours(found):
        yield f"{obstacle}. transformers' own loader cannot read it either: {reason}"
    elif not found.checkpoint.packed_layers:
        yield f"the config contradicts the tensors: it says {scheme.title}, and none is packed"
    elif requested and {method_of(requested), scheme.method} not in ({scheme.method}, {"fp8", "mxfp8"}):  # one class
        yield f"it is quantized with {scheme.method}, but quantization_config is for {method_of(requested)}"


def describe_routes() -> str:
    theirs = [dialect.title for method, dialect in DIALECTS.items() if library_that_loads(method)]
    ours = [dialect.title for dialect in DIALECTS.values() if dialect.title not in theirs]
    routes = [
        theirs and f"transformers' loader goes first for {', '.join(theirs)}",
        ours and f"our loader reads {', '.join(ours)}",
    ]
    return "; ".join(str(part) for part in (*routes, latest_note("loader")) if part)


def _same_commit(named: Source, read: Source, must_bind: bool) -> dict[str, Any]:
    """An adapter and its base have a commit each, and transformers takes one `revision` for both."""
    return named.same_commit(must_bind) if isinstance(named, HubSource) and read is named else {}


def _load_if_dense(
    load: Function, source: Source, options: dict[str, Any], has_failed: bool
) -> tuple[Any, Found | None]:
    """For a model on the Hub whose config names no method. Gives the dense model, or else the packed checkpoint.

    The Hub is asked for settings in other files only if the weights hold codes, or have none of the usual names.
    """
    looked: list[Found | NotOurs] = []

    def look_closer() -> Found | None:
        with refusals_of(source.name):
            looked[:] = looked or [find_packed(source)]
        return looked[0] if isinstance(looked[0], Found) else None

    def stop_if_packed() -> None:
        if look_closer():
            raise _IsPacked

    try:
        return Attempt(options, {}, stop_if_packed).run(load), None
    except (_IsPacked, OSError, ValueError) as error:
        has_codes = bool(looked)
        if not has_codes and has_failed:
            raise
        if (found := look_closer()) is not None:
            return None, found
        if source.failure and (has_codes or (isinstance(error, OSError) and not getattr(source, "is_offline", False))):
            raise source.failure from error
        raise


def _is_to_be_dense(found: Found) -> bool:
    return asks_for_dense(found.declared, found.source.options.get("quantization_config"))


def _after_downloading(found: Found, options: dict[str, Any]) -> dict[str, Any]:
    """`force_download` has been obeyed for the weights, which transformers would fetch once more."""
    if not options.get("force_download"):
        return options
    with suppress(OSError):  # transformers does without it too
        found.source.find("generation_config.json")
    return {**options, "force_download": False}


def _load_packed(load: Function, found: Found, options: dict[str, Any]) -> Any:
    reason = why_not_upstream(found)
    if reason is None and obstacle_to_ours(found) and found.scheme.method not in BY_A_LIBRARY:
        return _load_with_theirs(load, found, options)
    has_tried_theirs = reason is None
    if reason is None:
        try:
            return _load_with_theirs(load, found, options)
        except Exception as error:  # the last resort: upstream has more ways to fail than can be foreseen
            if isinstance(error, _OUT_OF_MEMORY) or _names_an_option(error, options):
                raise
            reason = f"it stopped with {summary_of(error)}"
        gc.collect()  # the model that it had begun
    try:
        return (_load_dense if _is_to_be_dense(found) else _load_with_ours)(load, found, options, reason)
    except NoPlace as error:
        if has_tried_theirs or why_no_fallback(found.scheme, found.checkpoint):
            raise
        refusal = str(error)
    try:
        return _load_with_theirs(load, found, options, f", because for ours {refusal}")
    except (ValueError, RuntimeError, ImportError) as error:
        if isinstance(error, _OUT_OF_MEMORY):
            raise
        raise ValueError(f"{refusal}. transformers' own loader stopped too, with {summary_of(error)}") from error


def _load_with_theirs(load: Function, found: Found, options: dict[str, Any], why: str = "") -> Any:
    values, is_named = found.scheme.values, bool(named_back_end(found.declared, options.get("quantization_config")))
    has_files_tensors = found.scheme.method in BY_A_LIBRARY
    attempt = PackedAttempt(options, values, found.checkpoint) if has_files_tensors else Attempt(options, values)
    with setting(back_end_is_named, is_named):
        loaded = attempt.run(load)
    note("loader", f"transformers' loader read {found.source.name}{why}")
    return loaded


def _load_dense(load: Function, found: Found, options: dict[str, Any], reason: str) -> Any:
    loaded = _load_with_ours(load, found, options, reason)
    try:
        dequantize_model(loaded[0] if isinstance(loaded, tuple) else loaded)
    except (ValueError, MemoryError):  # it is offloaded or sharded, or would have to be. transformers plans for that
        if missing_requirement(found.scheme.method) or misreading(found.scheme, found.declared, found.checkpoint):
            raise
    else:
        return loaded
    del loaded
    gc.collect()
    return Attempt(options, found.scheme.values).run(load)


def _names_an_option(error: Exception, options: dict[str, Any]) -> bool:
    return isinstance(error, TypeError) and any(f"keyword argument '{key}'" in str(error) for key in options)


def _load_with_ours(load: Function, found: Found, options: dict[str, Any], reason: str) -> Any:
    refuse(*faults_of_route(found, reason), kind=ValueError if found.checkpoint.packed_layers else NoPlace)
    quantizer = PackedQuantizer(found, options)
    # Packed tensors are buffers, which accelerate would otherwise keep on the GPU when it offloads their layer.
    options = {"offload_buffers": True, **options, "quantization_config": quantizer.quantization_config}
    options.pop("low_cpu_mem_usage", None)  # our layers start empty, which transformers 4 fills only with it
    with _collector_paused():
        loaded = PackedAttempt(options, found.scheme.values, found.checkpoint, quantizer).run(load)
    note("loader", f"our loader read {found.source.name}, and not transformers', because {reason}")
    return loaded


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A large MoE model is a million new objects, none of them garbage. Python would go through them many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
