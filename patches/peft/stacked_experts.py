"""One adapter for both forms of an MoE model.

transformers 5 stacks a block's E experts into the parameters `gate_up_proj` and `down_proj`, and PEFT adapts those
through `target_parameters`. It stores one pair of matrices for each stack:

    lora_A  [E * r, inputs]    expert e has rows e * r to (e + 1) * r
    lora_B  [outputs, r * E]   expert e has columns e, e + E, e + 2 * E, ...

A packed model has a layer for each expert and projection. Each gets an ordinary LoRA, and gate and up share their
`lora_A`. The config stays as it was, and the matrices are split as they are loaded and stacked as they are saved.
"""

from __future__ import annotations

import contextlib
import importlib.util
import re
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compat_patches.editor import Editor, Function
from compat_patches.engine.versions import is_at_least
from compat_patches.passes.convert import is_packed
from compat_patches.passes.idle_experts import packed_experts_of

from .._shared.scoped import bound, substituted
from .mirrored import is_mirrored, mirror

_PREFIX = "base_model.model."  # of the keys in an adapter's file
_CONVERSION = "peft.utils.transformers_weight_conversion"
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")
_STACKED_KEY = re.compile(r"(?P<layer>.*)\.\w+\.experts(?P<nesting>(\.base_layer)*)\.lora_A\.weight")


class _Stack(NamedTuple):
    """The layers that one of the dense model's parameters stands for."""

    parameter: str  # its path in the dense model
    path: str  # of the list of experts
    experts: Any
    projections: tuple[str, ...]

    def layers(self) -> Iterator[tuple[str, Any]]:
        for number, expert in enumerate(self.experts):
            yield from ((f"{self.path}.{number}.{name}", getattr(expert, name)) for name in self.projections)

    @property
    def shape(self) -> tuple[int, int]:
        layer = getattr(self.experts[0], self.projections[0])
        layer = getattr(layer, "base_layer", layer)
        return layer.in_features, layer.out_features * len(self.projections)

    @property
    def is_interleaved(self) -> bool:
        return getattr(self.experts[0], "interleaved", False)


def _stacks(model: Any) -> list[_Stack]:
    """For each block, gate and up together, and then down."""
    stacks = []
    for block_path, block in _base_model(model).named_modules():
        if (experts := packed_experts_of(block)) is None:
            continue
        expert, path = next(experts.children()), _WRAPPERS.sub("", f"{block_path}.experts")
        found = [name for name, child in expert.named_children() if any(map(_is_linear, child.modules()))]
        *inward, down = sorted(found, key=lambda name: name in ("down_proj", "w2"))
        dense_path = getattr(experts, "fused_path", path.replace(".block_sparse_moe.", ".mlp."))
        first = "gate_up_proj" if len(inward) == 2 else "up_proj"
        stacks.append(_Stack(f"{dense_path}.{first}", path, experts, tuple(inward)))
        stacks.append(_Stack(f"{dense_path}.down_proj", path, experts, (down,)))
    return stacks


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_packed(module)


def _base_model(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _matches(stack: _Stack, target: str) -> bool:
    return f".{stack.parameter}".endswith(f".{target}")


def _targeted(model: Any, config: Any) -> list[_Stack]:
    targets = getattr(config, "target_parameters", None)
    return [stack for stack in _stacks(model) if any(_matches(stack, name) for name in targets)] if targets else []


@contextlib.contextmanager
def targeting_separate_experts(model: Any, config: Any, adapter_name: str) -> Iterator[None]:
    """While the adapter is injected, its config names the experts' layers in place of the stacks."""
    stacks, stranded = _targeted(model, config), _stranded(model)
    if str(getattr(config, "target_modules", "")).lower() == "all-linear" and (stacks or stranded):
        _spare_experts(model, config)
    if not stacks:
        yield
        if any(adapter_name in getattr(layer, "lora_A", ()) for stack in stranded for _, layer in stack.layers()):
            warnings.warn(
                "This adapter's part for the experts will load on the packed model only. For one that the dense model "
                f"takes too, use target_parameters={sorted({stack.parameter.split('.')[-1] for stack in stranded})}.",
                stacklevel=2,
            )
        return
    paths, modules = [path for stack in stacks for path, _ in stack.layers()], config.target_modules
    with substituted(
        config,
        target_modules="|".join([modules, *map(_pattern, stacks)])
        if isinstance(modules, str)
        else {*paths, *(modules or ())},
        target_parameters=[name for name in config.target_parameters if not any(_matches(s, name) for s in stacks)],
        rank_pattern=_for_layers(config.rank_pattern, stacks, config.r),
        alpha_pattern=_for_layers(config.alpha_pattern, stacks, config.lora_alpha),
    ):
        yield
    for stack in stacks:
        for path, layer in stack.layers():
            if adapter_name not in getattr(layer, "lora_A", ()):
                raise ValueError(f"target_parameters names {stack.parameter}, but another setting excludes {path}.")
        for expert in stack.experts:
            first, *others = (getattr(expert, name).lora_A for name in stack.projections)
            for other in others:
                other[adapter_name] = first[adapter_name]


def _stranded(model: Any) -> list[_Stack]:
    """The stacks of a family, such as gpt-oss, for which PEFT cannot join the adapters of separate experts."""
    stacks = [stack for stack in _stacks(model) if hasattr(stack.experts, "fused_path")]
    if stacks and is_at_least("transformers", "5") and importlib.util.find_spec(_CONVERSION):
        tables = vars(importlib.import_module(_CONVERSION))
        family = tables.get("_MODEL_TO_CONVERSION_PATTERN", {}).get(model.config.model_type)
        return [] if family in tables.get("_MOE_FUSED_TARGETS", ()) else stacks
    return stacks


def _spare_experts(model: Any, config: Any) -> None:
    """Gives "all-linear" the meaning that it has on the dense model, whose experts are no linear layers."""
    from peft.tuners.tuners_utils import _maybe_include_all_linear_layers

    experts = {path for stack in _stacks(model) for path, _ in stack.layers()}
    expanded: Any = _maybe_include_all_linear_layers(config, model)
    config.target_modules = set(expanded.target_modules) - experts


def _pattern(stack: _Stack) -> str:
    return rf"{re.escape(stack.path)}\.\d+\.({'|'.join(stack.projections)})"


def _for_layers(values: dict[str, Any], stacks: list[_Stack], default: Any) -> dict[str, Any]:
    """A `rank_pattern` or `alpha_pattern` in which each expert's layer has the value of its stack."""
    own, used = {}, set()
    for stack in stacks:
        key = next((key for key in values if re.fullmatch(rf"(.*\.)?({key})", stack.parameter)), None)
        own[_pattern(stack)] = default if key is None else values[key]
        used.add(key if stack.parameter.endswith("gate_up_proj") else None)  # the other names may match layers too
    return {**own, **{key: value for key, value in values.items() if key not in used}}


def split(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """An adapter's tensors, with those of stacks divided among the experts' layers."""
    keys = [key for key in map(_STACKED_KEY.fullmatch, tensors) if key]
    if not keys or not (stacks := _stacks(model)):
        return tensors
    tensors = dict(tensors)
    sizes = {(tensors[key[0]].shape[1], len(tensors[key[0].replace(".lora_A.", ".lora_B.")])) for key in keys}
    upright, mirrored = (sizes <= {stack.shape[::step] for stack in stacks} for step in (1, -1))
    must_mirror = mirrored and (not upright or is_mirrored(stacks[0].experts))  # square stacks fit either way
    for key in keys:
        a, b = tensors.pop(key[0]), tensors.pop(key[0].replace(".lora_A.", ".lora_B."))
        a, b = mirror(a, b, len(stacks[0].experts)) if must_mirror else (a, b)
        prefix = _PREFIX if key[0].startswith(_PREFIX) else ""
        block = [stack for stack in stacks if prefix + stack.path.rsplit(".", 2)[0] == key["layer"]]
        fitting = [stack for stack in block if stack.shape == (a.shape[1], b.shape[0])]
        if not fitting:
            raise ValueError(f"The adapter's {key[0]}, of shape {tuple(a.shape)}, fits none of this model's experts.")
        stack = fitting[0 if key["nesting"] else -1]  # PEFT wraps the block once for each stack, and last for down
        count, parts = len(stack.experts), len(stack.projections)
        b = b.unflatten(1, (-1, count)).permute(2, 0, 1)
        b = b.unflatten(1, (-1, parts)).transpose(1, 2) if stack.is_interleaved else b.unflatten(1, (parts, -1))
        for place, (path, _) in enumerate(stack.layers()):
            expert, part = divmod(place, parts)
            tensors[f"{prefix}{path}.lora_A.weight"] = a.unflatten(0, (count, -1))[expert]
            tensors[f"{prefix}{path}.lora_B.weight"] = b[expert, part].contiguous()
    return tensors


def stack_up(stacks: list[_Stack], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `split`."""
    prefix = _PREFIX if any(key.startswith(_PREFIX) for key in tensors) else ""
    for place, stack in enumerate(stacks):
        paths, parts = [prefix + path for path, _ in stack.layers()], len(stack.projections)
        if f"{paths[0]}.lora_A.weight" not in tensors:  # as in the processes that do not save
            continue
        a, b = ([tensors.pop(f"{path}.lora_{side}.weight") for path in paths] for side in "AB")
        by_expert = torch.stack(b).unflatten(0, (-1, parts))
        by_expert = (by_expert.transpose(1, 2) if stack.is_interleaved else by_expert).flatten(1, 2)
        nesting = ".base_layer" * sum(later.path == stack.path for later in stacks[place + 1 :])
        name = f"{prefix}{stack.parameter.rpartition('.')[0]}{nesting}"
        pair = torch.cat(a[::parts]), by_expert.permute(1, 2, 0).flatten(1)
        pair = mirror(*pair, len(stack.experts)) if is_mirrored(stack.experts) else pair
        tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"] = pair
    return tensors


def convert_files(module: ModuleType, editor: Editor) -> None:
    def splitting(original: Function) -> Function:
        def set_state(model: Any, peft_model_state_dict: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
            return original(model, split(model, peft_model_state_dict), *args, **kwargs)

        return set_state

    def stacking(original: Function) -> Function:
        def get_state(*args: Any, **kwargs: Any) -> Any:
            tensors, call = original(*args, **kwargs), bound(original, *args, **kwargs).arguments
            return stack_up(_targeted(call["model"], call["model"].peft_config[call["adapter_name"]]), tensors)

        return get_state

    editor.wrap("set_peft_model_state_dict", splitting, ("model", "peft_model_state_dict"))
    editor.wrap("get_peft_model_state_dict", stacking, ("model", "state_dict", "adapter_name"))


def convert_for_transformers(module: ModuleType, editor: Editor) -> None:
    """The `load_adapter` of transformers 5 reads the file itself, and would drop what it does not know."""

    def splitting(original: Function) -> Function:
        def load_adapter(self: Any, *args: Any, **kwargs: Any) -> Any:
            call = bound(original, self, *args, **kwargs)
            given = call.arguments
            if "load_config" in given and any(map(packed_experts_of, self.modules())):
                import peft

                name, options = given["peft_model_id"], dict(given["adapter_kwargs"] or {})
                config = given["peft_config"] or peft.PeftConfig.from_pretrained(name, **options)
                if _targeted(self, config):
                    tensors = given["adapter_state_dict"] or peft.load_peft_weights(name, "cpu", **options)
                    given.update(peft_config=config, adapter_state_dict=split(self, tensors))
            return original(*call.args, **call.kwargs)

        return load_adapter

    editor.wrap("PeftAdapterMixin.load_adapter", splitting, ("self", "peft_model_id"))


def keep_targets(module: ModuleType, editor: Editor) -> None:
    """PEFT turns the names of experts' layers into those of stacks, which a packed model lacks."""

    def unless_separate(original: Function) -> Function:
        def convert(peft_config: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
            if not any(map(packed_experts_of, model.modules())):
                original(peft_config, model, *args, **kwargs)
            elif routers := _bare_routers(peft_config, model):  # which it still has to name as parameters
                others, peft_config.target_modules = set(peft_config.target_modules) - routers, routers
                original(peft_config, model, *args, **kwargs)
                peft_config.target_modules = {*others, *peft_config.target_modules}

        return convert

    editor.wrap("convert_peft_config_for_transformers", unless_separate, ("peft_config", "model"))


def _bare_routers(config: Any, model: nn.Module) -> set[str]:
    """Those of `target_modules` that name routers whose weight is dense, and in no linear layer."""
    targets = getattr(config, "target_modules", None) or ()
    routers = [module for path, module in model.named_modules() if path.endswith(".gate")]
    if isinstance(targets, str) or any(map(_is_linear, routers)):
        return set()
    return {target for target in targets if target.rpartition(".")[2] == "gate"}
