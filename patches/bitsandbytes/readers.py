"""Finds the linear layers whose `weight` a model's own code reads, from that code's source."""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

_SETS_UP = re.compile(
    r"^__|(^|_)(init|initialize|reset|resize|tie|load|prune)(_|$)"
)  # such methods are no part of a call
_READ = re.compile(r"self\.([\w.]+)\.weight")
# Words in a condition, which show that its branches allow for a quantized weight, or are not taken by default.
_GUARDS = {"is_floating_point", "_is_quantized", "_pre_quantization_dtype", "quant_state", "pretraining_tp"}
_CODES = {4: "uint8", 8: "int8"}


def layers_that_are_read(model: nn.Module, bits: int) -> dict[str, nn.Linear]:
    """By path. A read is harmless only if it asks for the device, is part of a condition, or is guarded by one."""
    modules = dict(model.named_modules())
    paths = (
        f"{owner}.{name}".lstrip(".")
        for owner, module in modules.items()
        for name in _names_read_by(type(module), bits)  # type: ignore[arg-type]
    )
    return {path: layer for path in paths if isinstance(layer := modules.get(path), nn.Linear)}


@functools.lru_cache(maxsize=256)
def _names_read_by(kind: type, bits: int) -> list[str]:
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    trees = (_source_of(member) for name, member in members.items() if not _SETS_UP.search(name))
    reads = (read for tree in trees if tree for read in _reads(tree, frozenset()))
    return sorted({name for name, conditions in reads if not _is_guarded(name, conditions, bits)})


def _source_of(member: Any) -> ast.AST | None:
    function = member.fget if isinstance(member, property) else member
    if not inspect.isfunction(function):
        return None
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or "weight" not in code.co_names:
        return None
    try:
        source = inspect.getsource(code)
        return ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):  # it was typed in, or is a lambda in the middle of a line
        return None


def _reads(node: ast.AST, conditions: frozenset[str]) -> Iterator[tuple[str, frozenset[str]]]:
    """Each layer's path below `self`, with the words of the conditions around that read."""
    test = node.test if isinstance(node, (ast.If, ast.IfExp)) else None
    if test is not None:
        conditions |= set(re.findall(r"\w+", ast.unparse(test)))
    elif isinstance(node, ast.Attribute):
        if node.attr == "device" and isinstance(node.value, ast.Attribute):
            return
        if node.attr == "weight" and (read := _READ.fullmatch(re.sub(r"\[(\d+)\]", r".\1", ast.unparse(node)))):
            yield read[1], conditions
    for child in ast.iter_child_nodes(node):
        if child is not test:
            yield from _reads(child, conditions)


def _is_guarded(name: str, conditions: frozenset[str], bits: int) -> bool:
    # Mamba's fused training kernel takes `out_proj`, a third of the block. It raises on 4-bit codes, for their shape.
    is_left_to_raise = bits == 4 and name == "out_proj" and "training" in conditions
    return is_left_to_raise or _CODES[bits] in conditions or not conditions.isdisjoint(_GUARDS)
