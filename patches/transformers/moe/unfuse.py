"""Gives one model back the separate experts that quantizers and quantized checkpoints need.

transformers 5 stacks a block's experts into 3-D parameters, and merges a checkpoint's tensors as it reads them.
"""

from __future__ import annotations

import copy
import importlib.util
import re
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from compat_patches.editor import Editor, Function
from compat_patches.layers.experts import EvenlySplitExperts, Experts, GatedExpert, OwnGateExpert, UngatedExpert

_STACKS = {"gate_up_proj", "up_proj", "down_proj"}


def keep_separate(module: ModuleType, editor: Editor) -> None:
    def adapted(original: Function) -> Function:
        return lambda model, *args, **kwargs: adapt_conversions(model, original(model, *args, **kwargs))

    editor.wrap("get_model_conversion_mapping", adapted, ("model",))


def unfuse_experts(model: nn.Module, wanted: Callable[[str], bool] = lambda path: True) -> None:
    """Replaces fused experts by lists of `nn.Linear` experts of the same values, named as checkpoints name them.

    `wanted` gets the path of each fused module. A model that has none is left as it is.
    """
    paths = list(filter(wanted, fused_paths(model)))
    conversions = upstream_conversions(model) if paths else []
    renamings = [step.reverse_transform() for step in reversed(conversions) if not hasattr(step, "operations")]
    for path in paths:
        block_path, _, name = path.rpartition(".")
        block = model.get_submodule(block_path)
        experts: Any = _unfused(getattr(block, name), lambda stack: _stored_names(conversions, f"{path}.{stack}"))  # noqa: B023
        experts.fused_path = path
        setattr(block, name, experts)
        _restore_block_name(model, path, renamings)
    if paths and getattr(model, "_weight_conversions", None):  # what save_pretrained reverses
        vars(model)["_weight_conversions"] = adapt_conversions(model, vars(model)["_weight_conversions"])


def fused_paths(model: nn.Module) -> list[str]:
    return [path for path, module in model.named_modules() if _is_fused(module)]


def upstream_conversions(model: nn.Module, key_mapping: dict[str, str] | None = None, **options: bool) -> list[Any]:
    """How transformers 5 renames and merges a checkpoint's tensors for this model. transformers 4 has no such list."""
    if importlib.util.find_spec("transformers.conversion_mapping") is None:
        return []
    mapping = importlib.import_module("transformers.conversion_mapping")
    return list(mapping.get_model_conversion_mapping(model, key_mapping, **options))


def adapt_conversions(model: nn.Module, conversions: list[Any]) -> list[Any]:
    """Leaves out the merging of the experts that `unfuse_experts` separated, and follows the blocks that it renamed."""
    unfused = {
        path: vars(module)["fused_path"] for path, module in model.named_modules() if "fused_path" in vars(module)
    }
    stacks = [f"{path}.{stack}" for path in unfused.values() for stack in _STACKS]
    kept = [step for step in conversions if not any(_merges_into(step, stack) for stack in stacks)]

    moves = defaultdict(list)  # one pattern for all layers, since each is tried on every tensor
    for path, fused_path in unfused.items():
        if path.split(".")[-2:] == fused_path.split(".")[-2:]:
            continue
        if any(_renames(step, f"{path}.0.weight") for step in kept):
            layers, number, block, _ = fused_path.split(".")[-4:]
            moves[layers, block, path.split(".")[-2]].append(number)
        else:  # transformers 5.0 renames the router alone, which can then simply keep its name
            kept = [step for step in kept if not _renames(step, _router_beside(path))]
    for (layers, block, stored_block), numbers in moves.items():
        renaming = importlib.import_module("transformers.core_model_loading").WeightRenaming
        # Saving swaps the two patterns. A bare dot in the second would then match `ffn_hc` as well as `ffn.`.
        kept.append(renaming(rf"{layers}\.({'|'.join(numbers)})\.{block}\.", rf"{layers}\.\1\.{stored_block}\."))
    return kept


def _is_fused(module: nn.Module) -> bool:
    # transformers marks the classes that share its interface for experts with `is_transposed`.
    if not hasattr(module, "is_transposed") and type(module).__name__ != "Llama4TextExperts":
        return False
    held = {name.removesuffix("_bias") for name in module.state_dict()}
    return len(held) == 2 and held <= _STACKS and not getattr(module, "has_post_expert_norm", False)


def _merges_into(step: Any, stack: str) -> bool:
    per_expert = hasattr(step, "operations") and "*" in step.source_patterns[0]
    return per_expert and len(step.target_patterns) == 1 and re.search(f"{step.target_patterns[0]}$", stack) is not None


def _renames(step: Any, key: str) -> bool:
    return not hasattr(step, "operations") and step.rename_source_key(key)[0] != key


def _router_beside(experts_path: str) -> str:
    return f"{experts_path.rpartition('.')[0]}.gate.weight"


def _stored_names(conversions: list[Any], stack: str) -> list[str]:
    """What a checkpoint calls the projections that go into this parameter, such as w1 and w3."""
    for step in conversions:
        if _merges_into(step, stack):
            return [re.findall(r"\w+", source)[-2] for source in step.source_patterns]
    return ["gate_proj", "up_proj"] if stack.endswith("gate_up_proj") else [stack.rpartition(".")[2]]


def _restore_block_name(model: nn.Module, path: str, renamings: list[Any]) -> None:
    """Registers the block under the checkpoint's name for it. The layer's code still finds it under the other."""
    stored = _router_beside(path)
    for renaming in renamings:
        stored = renaming.rename_source_key(stored)[0]
    parts, stored_parts = path.split("."), stored.split(".")[: path.count(".") + 1]
    if len(parts) < 4 or parts[-4:-2] != stored_parts[-4:-2] or parts[-2] == stored_parts[-2]:
        return
    layer, name = model.get_submodule(".".join(parts[:-2])), parts[-2]
    vars(layer)[name] = layer._modules[name]
    for key in list(layer._modules):
        layer._modules[stored_parts[-2] if key == name else key] = layer._modules.pop(key)


def projections_of(fused: Any, names_of: Callable[[str], list[str]]) -> dict[str, tuple[Tensor, Tensor | None]]:
    """Views of each projection's weights, [experts, outputs, inputs], and of its biases."""
    interleaved, stacks = _is_interleaved(fused), {}
    for stack in ("gate_up_proj" if hasattr(fused, "gate_up_proj") else "up_proj", "down_proj"):
        weights, biases, names = getattr(fused, stack), getattr(fused, f"{stack}_bias", None), names_of(stack)
        weights = weights.mT if getattr(fused, "is_transposed", True) else weights
        width = weights.shape[1] // len(names)
        for place, name in enumerate(names):
            rows = slice(place, None, len(names)) if interleaved else slice(place * width, (place + 1) * width)
            stacks[name] = (weights[:, rows], None if biases is None else biases[:, rows])
    return stacks


def _is_interleaved(fused: Any) -> bool:
    return not getattr(fused, "is_concatenated", type(fused).__name__ != "GptOssExperts")


def _unfused(fused: Any, names_of: Callable[[str], list[str]]) -> nn.Module:
    interleaved, stacks = _is_interleaved(fused), projections_of(fused, names_of)
    weightless = copy.copy(fused)
    weightless._parameters = {}
    has_own_gate = hasattr(fused, "_apply_gate") and fused._apply_gate.__name__ != "_default_apply_gate"

    def expert(number: int) -> nn.Module:
        projections = {
            name: _linear(weights[number], None if biases is None else biases[number], fused.down_proj.requires_grad)
            for name, (weights, biases) in stacks.items()
        }
        if not hasattr(fused, "gate_up_proj"):
            return UngatedExpert(projections, copy.copy(fused.act_fn))
        if has_own_gate:
            return OwnGateExpert(projections, weightless._apply_gate, interleaved)
        return GatedExpert(projections, copy.copy(fused.act_fn))

    container = Experts if hasattr(fused, "is_transposed") else EvenlySplitExperts
    return container(map(expert, range(len(fused.down_proj)))).train(fused.training)


def _linear(weight: Tensor, bias: Tensor | None, trainable: bool) -> nn.Module:
    linear = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(linear)  # nn.Linear's would draw a weight, which takes seconds for thousands of experts
    linear.out_features, linear.in_features = weight.shape
    for name, values in (("weight", weight), ("bias", bias)):
        own = None if values is None else values.detach().clone(memory_format=torch.contiguous_format)
        linear._parameters[name] = None if own is None else nn.Parameter(own, trainable)
    return linear
