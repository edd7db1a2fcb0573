"""Chooses the loader for one call of `from_pretrained`, from the settings and the tensors.

A dense model, and a method that is not ours, go to transformers untouched. So does an AWQ or GPTQ checkpoint that its
own loader is expected to read, since a compiled extension may then run it. Every other one goes to our loader.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from compat_patches.checkpoints.checks import refuse
from compat_patches.checkpoints.dialects import DIALECTS
from compat_patches.checkpoints.settings import method_of
from compat_patches.editor import Function
from compat_patches.engine.messages import latest_note, note, summary_of
from compat_patches.engine.settings import active

from ..._shared.hub import source_for
from .attempt import Attempt, PackedAttempt
from .found import Found, find_packed
from .parallel import parallel_obstacle, parallel_option
from .quantizer import PackedQuantizer
from .upstream import DRAWBACKS, misreading, missing_requirement


def route(load: Function, name: Any, options: dict[str, Any]) -> Any:
    """`load(**options)` is transformers' `from_pretrained` for this name."""
    found = find_packed(source_for(name, options))
    if isinstance(found, str):
        return Attempt(options).run(load)
    try:
        refuse(*found.faults())
        return _load_packed(load, found, _after_downloading(found, options))
    except ValueError as error:
        error.args = (f"Cannot load {found.source.name}: {error}",)
        raise


def why_not_upstream(found: Found) -> str | None:
    """None if transformers' own loader is to go first."""
    scheme = found.scheme
    if obstacle_to_ours(found):
        return missing_requirement(scheme.method)
    if option := parallel_option(found.source.options):
        return f"it would not divide the packed layers as {option} asks"
    if active.kernels == "triton":
        return "COMPAT_PATCHES_KERNELS asks for our kernels"
    known = DRAWBACKS.get(scheme.method) or missing_requirement(scheme.method)
    return known or misreading(scheme, found.declared, found.checkpoint)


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
    elif requested and method_of(requested) != scheme.method:
        yield f"it is quantized with {scheme.method}, but quantization_config is for {method_of(requested)}"


def describe_routes() -> str:
    routes = [
        f"{dialect.title} goes to our loader, since transformers' cannot run: {reason}"
        if (reason := missing_requirement(method))
        else f"{dialect.title} goes to transformers' loader, and to ours if that does not fit the checkpoint"
        for method, dialect in DIALECTS.items()
        if method not in DRAWBACKS
    ]
    always = ", ".join(DIALECTS[method].title for method in DRAWBACKS)
    return "; ".join(filter(None, [*routes, f"{always} go to our loader", latest_note("loader")]))


def _after_downloading(found: Found, options: dict[str, Any]) -> dict[str, Any]:
    """`force_download` has been obeyed for the weights, which transformers would fetch once more."""
    if not options.get("force_download"):
        return options
    found.source.find("generation_config.json")
    return {**options, "force_download": False}


def _load_packed(load: Function, found: Found, options: dict[str, Any]) -> Any:
    reason = why_not_upstream(found)
    if reason is None and found.scheme.method in DRAWBACKS:  # their layers' tensors are not those of the file
        return Attempt(options).run(load)
    if reason is None:
        try:
            loaded = PackedAttempt(options, found.checkpoint).run(load)
        except Exception as error:  # the last resort: upstream has more ways to fail than can be foreseen
            if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or _names_an_option(error, options):
                raise
            reason = f"it stopped with {summary_of(error)}"
        else:
            note("loader", f"transformers' loader read {found.source.name}")
            return loaded
        gc.collect()  # the model that it had begun
    return _load_with_ours(load, found, options, reason)


def _names_an_option(error: Exception, options: dict[str, Any]) -> bool:
    return isinstance(error, TypeError) and any(f"keyword argument '{key}'" in str(error) for key in options)


def _load_with_ours(load: Function, found: Found, options: dict[str, Any], reason: str) -> Any:
    refuse(*faults_of_route(found, reason))
    quantizer = PackedQuantizer(found.scheme, found.checkpoint, options.get("key_mapping"))
    # Packed tensors are buffers, which accelerate would otherwise keep on the GPU when it offloads their layer.
    options = {"offload_buffers": True, **options, "quantization_config": quantizer.quantization_config}
    options.pop("low_cpu_mem_usage", None)  # our layers start empty, which transformers 4 fills only with it
    with _collector_paused():
        loaded = PackedAttempt(options, found.checkpoint, quantizer).run(load)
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
