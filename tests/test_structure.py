"""The shape of the source: where files are, and which way imports point."""

import ast
import graphlib
import importlib.util
import re

from compat_patches.formats import FORMATS
from tests.processes import ROOT

BASE = {"engine", "record", "editor"}
# A part -> the parts that it may import.
ALLOWED = {
    "formats": set(),
    "kernels": {"formats", "engine"},
    "layers": {"kernels", "formats", "engine", "old_layers"},
    "checkpoints": {"layers", "formats", "engine"},
    "passes": {"layers", "kernels", "formats", "engine"},
    "quantizing": {"layers", "formats"},
    "graphs": {"layers"},
    "decoding": {"graphs", "layers", "kernels", "formats", "engine"},
    **dict.fromkeys(BASE, BASE),
    "probing": {*BASE, ""},
    "cli": {*BASE, "", "probing", "kernels", "checkpoints", "patches"},
    "version_matrix": {*BASE, "cli", "probing"},
    "patches": {
        *BASE,
        *("", "probing", "decoding", "graphs", "quantizing", "passes", "checkpoints", "layers", "kernels", "formats"),
    },
    "": {*BASE, "old_names"},
    "__main__": {"cli"},
    "old_names": set(),
    "torch_internals": set(),
    "old_layers": {"layers", "formats"},
    "startup": set(),
}
UPSTREAM = {"transformers", "awq", "auto_gptq", "bitsandbytes", "peft", "accelerate", "optimum"}


def module_name(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ".".join(["compat_patches", *parts[parts[0] == "compat_patches" :]]).removesuffix(".__init__")


FILES = {
    module_name(f): f for top in ("compat_patches", "patches", "version_matrix") for f in (ROOT / top).rglob("*.py")
}
TREES = {name: ast.parse(file.read_bytes()) for name, file in FILES.items()}


def imports_of(name):
    """Also those inside functions."""
    package = name if FILES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{a.name}" if f"{source}.{a.name}" in FILES else source for a in node.names)


def part_of(name):
    return [*name.split("."), ""][1]


def test_at_most_eight_files_are_at_the_top():
    assert len([file for file in (ROOT / "compat_patches").iterdir() if file.is_file()]) <= 8


def test_imports_point_one_way():
    for name in FILES:
        imported = {part_of(other) for other in imports_of(name) if other in FILES}
        assert imported <= {part_of(name), "torch_internals", *ALLOWED[part_of(name)]}, name


def test_no_module_of_ours_is_imported_by_its_name_in_a_string():
    """The test above would not see it. Only the engine finds patches by name, and pickles name what has moved."""
    for name, tree in TREES.items():
        if part_of(name) not in ("engine", "old_names", ""):
            texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
            assert not {text for text in texts if text in FILES and part_of(text) == "patches"}, name


def test_there_is_no_cycle():
    graph = {name: {other for other in imports_of(name) if other in FILES} for name in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_only_the_patches_import_an_upstream_library():
    for name in FILES:
        assert part_of(name) == "patches" or not UPSTREAM & {other.split(".")[0] for other in imports_of(name)}, name


def test_no_code_compares_a_formats_name():
    """In the patches, the same words name a config's `quant_method`."""
    for name, tree in TREES.items():
        if part_of(name) in ("kernels", "layers", "checkpoints", "passes"):
            compared = [node for test in ast.walk(tree) if isinstance(test, ast.Compare) for node in ast.walk(test)]
            assert not [node for node in compared if isinstance(node, ast.Constant) and node.value in FORMATS], name


def test_torchs_private_names_are_in_one_file():
    """The probes stand in for parts of torch, and so must name them."""
    for name, tree in TREES.items():
        if part_of(name) != "torch_internals" and ".probes" not in name:
            paths = [
                *imports_of(name),
                *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)),
            ]
            assert not [path for path in paths if re.match(r"torch(\.\w+)*\._[a-zA-Z]", path)], name
