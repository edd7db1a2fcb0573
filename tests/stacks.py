"""Writes a dense MoE model's experts as quantized stacks, as each tool does. Shares no code with the product."""

import re

import torch


def as_parameters(dense, writer, suffixes, is_transposed, keeps_order=False):
    """Quantizes each stack of `dense`, which gets the exact values. `suffixes` renames the writer's tensors.

    `is_transposed` if the dense stacks are [experts, inputs, outputs]. `keeps_order` if the quantized ones are too.
    """
    packed = {}
    for key in [key for key in dense if re.search(r"experts\.\w+_proj$", key)]:
        layers, exact = zip(*(writer.pack(key, weight.T if is_transposed else weight) for weight in dense[key]))
        dense[key] = torch.stack([weight.T if is_transposed else weight for weight in exact]).float()
        for name in layers[0]:
            stack = torch.stack([layer[name] for layer in layers])
            stack = stack.mT if keeps_order and stack.dim() == 3 else stack
            stack = stack[0] if name in ("weight_scale_2", "input_scale") else stack  # ModelOpt has one for the block
            suffix = suffixes.get(name, f"_{name}")
            packed[key + suffix] = (stack.unflatten(2, (-1, 16)) if suffix == "_blocks" else stack).contiguous()
    return packed


def as_gpt_oss(dense, writer):
    return as_parameters(dense, writer, {"weight": "_blocks", "weight_scale": "_scales"}, is_transposed=True)


def as_modelopt(dense, writer):
    return as_parameters(dense, writer, {"weight": ""}, is_transposed=True, keeps_order=True)


def stack_layers(tensors):
    """As compressed-tensors' MoEExpertPacker does, in place."""
    for first in [key for key in tensors if ".experts.0." in key and "up_proj" not in key]:
        parts = [first, first.replace("gate_proj", "up_proj")] if "gate_proj" in first else [first]
        keys = ([part.replace(".experts.0.", f".experts.{number}.") for number in range(4)] for part in parts)
        dtype, stacks = tensors[first].dtype, [torch.stack([tensors.pop(key).double() for key in own]) for own in keys]
        tensors[first.replace(".experts.0.", ".experts.").replace("gate_proj", "gate_up_proj")] = torch.cat(
            stacks, 1
        ).to(dtype)
