"""What a user sees: a model of Llama-3-8B's shape with random weights, batch 1, 128 prompt tokens."""

from __future__ import annotations

import argparse
import copy
import functools
import os
import statistics
import tempfile
from collections.abc import Callable

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import compat_patches

from . import contenders
from .timing import capture, machine, replay_microseconds, use_capturable_stream, wall_seconds

PROMPT, NEW_TOKENS, CACHE, ROUNDS = 128, 33, 160, 5
CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
)


def with_linears(model: nn.Module, build: Callable[[int, int], contenders.Built]) -> nn.Module:
    model, layer_for = copy.deepcopy(model), functools.cache(build)
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, copy.deepcopy(layer_for(child.in_features, child.out_features)[0]))
    return model.eval()


def generate_seconds(model: nn.Module, prompt: torch.Tensor, tokens: int) -> float:
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    return wall_seconds(lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **options))


def graph_tokens_per_second(model: nn.Module, prompt: torch.Tensor) -> float:
    cache = StaticCache(config=CONFIG, max_cache_len=CACHE)
    position = torch.tensor([[PROMPT]], device="cuda")
    mask = torch.zeros(1, 1, 1, CACHE, device="cuda").half()  # a boolean one is converted in each layer
    mask[..., PROMPT + 1 :] = -torch.inf
    model(prompt, past_key_values=cache)
    step = functools.partial(model, prompt[:, :1], mask, position_ids=position, past_key_values=cache)
    return 1e6 / replay_microseconds(capture([step]))


def host_microseconds(model: nn.Module) -> float:
    layer, x = model.model.layers[0].self_attn.k_proj, torch.randn(1, 1, 4096, device="cuda").half()
    return min(wall_seconds(lambda: [layer(x) for _ in range(500)]) for _ in range(5)) / 500 * 1e6


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(machine())
    use_capturable_stream()  # and no other until the graphs are timed: with several in use, every replay is slower
    torch.set_default_dtype(torch.float16)
    with torch.device("cuda"):
        fp16 = LlamaForCausalLM(CONFIG).eval()
    torch.set_default_dtype(torch.float32)
    field = {"fp16": (fp16, False)}
    field |= {ours.name: (with_linears(fp16, ours.build), True) for ours in contenders.ours()}
    if "AWQ, ours" in field:
        field["AutoAWQ"] = (field["AWQ, ours"][0], False)
    prompt = torch.randint(0, CONFIG.vocab_size, (1, PROMPT), device="cuda")

    cold, graph, host = {}, {}, {}
    for name, (model, patched) in field.items():
        compat_patches.apply() if patched else compat_patches.undo()
        cold[name], graph[name] = generate_seconds(model, prompt, 2), graph_tokens_per_second(model, prompt)

    torch.cuda.set_stream(torch.cuda.default_stream())
    first, whole = ({name: [] for name in field} for _ in range(2))
    for round_ in range(ROUNDS):  # taking turns, since the host's speed drifts
        for name, (model, patched) in field.items():
            compat_patches.apply() if patched else compat_patches.undo()
            if round_ == 0:
                generate_seconds(model, prompt, NEW_TOKENS)  # attention plans each length once
                host[name] = host_microseconds(model)
            generate_seconds(model, prompt, 2)  # turning the patches on again makes each layer check its tensors
            first[name].append(generate_seconds(model, prompt, 1))
            whole[name].append(generate_seconds(model, prompt, NEW_TOKENS))

    print("\n| Linear layers | First call, cold cache | First token | generate | CUDA graph | Host time per layer |")
    print("|---" * 6 + "|")
    for name in field:
        to_first, to_last = statistics.median(first[name]), statistics.median(whole[name])
        rate = (NEW_TOKENS - 1) / (to_last - to_first)
        print(
            f"| {name} | {cold[name]:.1f} s | {to_first * 1e3:.0f} ms | {rate:.1f} tokens/s "
            f"| {graph[name]:.0f} tokens/s | {host[name]:.1f} us |"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"], torch.no_grad():
        main()
