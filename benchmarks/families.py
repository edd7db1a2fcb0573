"""Today's most used families, in their real shapes: tokens a second, and where a step's time goes.

python -m benchmarks.families Qwen3.5-9B --layers 4 --profile
"""

from __future__ import annotations

import argparse
import collections
import tempfile
from pathlib import Path

import torch
import transformers

import compat_patches

from . import limit
from .family_checkpoints import FAMILIES, auto_class, write_family
from .timing import machine, wall_seconds


def seconds(model: torch.nn.Module, prompt_tokens: int, new_tokens: int, batch: int = 1) -> float:
    prompt = torch.randint(3, 1000, (batch, prompt_tokens), device="cuda")
    options = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
    return wall_seconds(lambda: model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options))


def kernel_times(model: torch.nn.Module, prompt_tokens: int, new_tokens: int) -> tuple[collections.Counter, ...]:
    """Each kernel's launches, and the microseconds by which it ends after the one before, or after its own start."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(model, prompt_tokens, new_tokens)
    launches, times, end = collections.Counter(), collections.Counter(), 0.0
    events = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    for event in sorted(events, key=lambda event: event.time_range.end):
        name = event.name.replace("at::native::", "").removeprefix("void ")[:90]
        launches[name] += 1
        times[name] += event.time_range.end - max(event.time_range.start, end)  # dependent launches overlap
        end = event.time_range.end
    return launches, times


def print_profile(title: str, launches: collections.Counter, times: collections.Counter, repeats: int = 1) -> None:
    print(f"\n{title}: {launches.total() / repeats:.0f} launches, {times.total() / repeats:,.0f} us on the GPU")
    for name, total in times.most_common(24):
        print(
            f"{total / repeats:9.1f} us {launches[name] / repeats:6.1f} x {total / max(launches[name], 1):7.1f}  {name}"
        )


def measure(name: str, with_profile: bool, **changes: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_family(Path(folder), name, **changes)
        most = limit.tokens_per_second(Path(folder))
        kind = auto_class(transformers.AutoConfig.from_pretrained(folder))
        model = kind.from_pretrained(folder, dtype="auto", device_map="cuda")
    first, rate = seconds(model, 130, 256), 256 / seconds(model, 128, 256)
    prompts = [min(seconds(model, length, 1) for _ in range(3)) * 1e3 for length in (128, 2048)]
    print(f"| {name} | {rate:.0f} | {rate / most:.0%} | {prompts[0]:.0f}, {prompts[1]:.0f} | {first:.1f} |", flush=True)
    if with_profile:
        longer, shorter = kernel_times(model, 128, 40), kernel_times(model, 128, 20)
        print(
            *(each.reason for each in compat_patches.status() if each.id.endswith(("-generate", "-decoding"))), sep="\n"
        )
        print_profile("A step", longer[0] - shorter[0], longer[1] - shorter[1], repeats=20)
        print_profile("A prompt of 2,048", *kernel_times(model, 2048, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(FAMILIES), help=f"of {', '.join(FAMILIES)}")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--profile", action="store_true", help="also prints the time of each kernel")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"{machine()}, transformers {transformers.__version__}\n")
    print("| Model | Tokens/s | Of the limit | First token after 128 and 2,048, ms | First call, s |")
    print("|---|---|---|---|---|")
    for name in options.models:
        measure(name, options.profile, **({"num_hidden_layers": options.layers} if options.layers else {}))


if __name__ == "__main__":
    main()
