"""What an unchanged script gets: `from_pretrained` on a checkpoint of a real model's shape, then `generate`.

A figure is the tokens a second over one whole call, prompt included, with a prompt length that its process has not
seen. One earlier call of the same kind comes before it. The processes load side by side, and take turns to be timed.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import compat_patches
from compat_patches.layers.linear import QuantizedLinear

from . import limit
from .contenders import import_layers, installed
from .family_checkpoints import FAMILIES, auto_class, write_family
from .real_shapes import write_checkpoint
from .timing import machine, wall_seconds

NEW_TOKENS, LONG_CONTEXT, PICTURE_TOKENS = 256, 8192, 64
LLAMA = "Llama-3-8B"
PLOTTED = {
    "AWQ": "AWQ, with the import",
    "NVFP4": "NVFP4, with the import",
    "FP8": "FP8, with the import",
    "bitsandbytes' NF4": "NF4, with the import",
    "fp16, compiled with a static cache": "fp16, compiled",
    "fp16": "fp16",
    "AutoAWQ's layers, without the import": "AWQ, on AutoAWQ's layers",
}


def lengths_around(length: int) -> list[int]:
    """For a time to the first token: 30 in equal ratios from half the length to twice, in a random order."""
    return random.Random(0).sample([round(length * 2 ** ((step - 14.5) / 15)) for step in range(30)], 30)


class Script:
    """A user's process."""

    def __init__(self, folder: Path) -> None:
        kind = auto_class(transformers.AutoConfig.from_pretrained(folder))
        self.model = kind.from_pretrained(folder, torch_dtype="auto", device_map="cuda")
        self.limit = limit.tokens_per_second(folder)
        self._lengths = itertools.count(134, -1)  # downwards, so that a static cache need not grow and compile again

    def seconds(
        self, tokens: int = NEW_TOKENS, batch: int = 1, length: int = 0, longer_by: int = 0, **options: object
    ) -> float:
        prompt = torch.randint(3, 100_000, (batch, length or next(self._lengths) + longer_by), device="cuda")
        if "pixel_values" in options:
            prompt[:, 8 : 8 + PICTURE_TOKENS] = self.model.config.image_token_id
            options["mm_token_type_ids"] = (prompt == self.model.config.image_token_id).long()
        padding = torch.arange(batch, device="cuda")[:, None] * 8
        mask = (torch.arange(prompt.shape[1], device="cuda") >= padding).long()
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0, **options}
        return wall_seconds(lambda: self.model.generate(input_ids=prompt * mask, attention_mask=mask, **options))

    def rate(self, batch: int = 1, **options: object) -> float:
        return batch * NEW_TOKENS / self.seconds(batch=batch, **options)

    def second_rate(self, **options: object) -> float:
        self.seconds(**options)
        return self.rate(**options)

    def step_rate(self, **options: Any) -> float:
        """Without the prompt's time. One of the first five calls captures the prompt."""
        *_, prompt, whole = (self.seconds(count, **options) for count in (NEW_TOKENS, 1, 1, 1, 1, 1, NEW_TOKENS))
        return (NEW_TOKENS - 1) / (whole - prompt)


# A job prepares its process up to its first `yield`. Then it has the GPU to itself, and yields rows.
Rows = Iterator["tuple[str, float, str] | None"]


def greedy(script: Script, label: str) -> Rows:
    yield None
    yield f"{label}, first call", script.seconds(), "s"
    rate = script.rate()
    yield label, rate, f"tokens/s, {rate / script.limit:.0%} of the bandwidth limit"


def with_prompts(script: Script, label: str) -> Rows:
    yield from greedy(script, label)
    yield f"{label}, batch 8, left-padded", script.second_rate(batch=8), "tokens/s"
    for length in (128, 2048):
        times = [script.seconds(1, length=each) for each in lengths_around(length)]
        yield f"{label}, first token after {length:,}", statistics.median(times) * 1e3, f"ms, {sum(times):.2f} s in all"
        yield f"{label}, the best of the first three of those", min(times[:3]) * 1e3, "ms"


def with_a_picture(script: Script, label: str) -> Rows:
    yield from greedy(script, label)
    pixels = torch.randn(4 * PICTURE_TOKENS, 3 * 2 * 16 * 16, device="cuda")  # patches of two frames
    picture = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 16, 16]], device="cuda")}
    yield f"{label}, steps after a text", script.step_rate(), "tokens/s"
    yield f"{label}, steps after a picture", script.step_rate(**picture), "tokens/s"


def cold_cache(script: Script, label: str) -> Rows:
    yield None
    yield f"{label}, first call, empty Triton cache", script.seconds(), "s"


def every_use(script: Script, label: str) -> Rows:
    yield from greedy(script, label)
    yield from short_calls(script, label)
    yield f"{label}, top-p sampling", script.second_rate(do_sample=True, temperature=0.6, top_p=0.9), "tokens/s"
    yield f"{label}, batch 8, left-padded", script.second_rate(batch=8), "tokens/s"
    yield f"{label}, decoding at a context of 8,192", script.step_rate(longer_by=LONG_CONTEXT - 120), "tokens/s"
    disable("transformers.fused-decoding")
    yield f"{label}, the general route alone", script.second_rate(), "tokens/s"
    disable("")
    if installed("peft"):
        import peft

        adapter = peft.LoraConfig(r=16, target_modules=r".*_proj", init_lora_weights=False, task_type="CAUSAL_LM")
        script.model = peft.get_peft_model(script.model, adapter).eval()
        yield f"{label}, unmerged LoRA on all linears", script.second_rate(), "tokens/s"


def short_calls(script: Script, label: str) -> Rows:
    for tokens, what in ((1, "one token"), (5, "five tokens")):
        yield f"{label}, a call for {what}", script.seconds(tokens) * 1e3, "ms"


def eager(script: Script, label: str) -> Rows:
    disable("transformers.fast-generate")
    script.seconds()
    yield None
    yield label, script.rate(), "tokens/s"
    yield from short_calls(script, label)


def fp16(script: Script, label: str) -> Rows:
    script.seconds()
    script.seconds(cache_implementation="static")
    yield None
    yield label, script.rate(), "tokens/s"
    yield f"{label}, compiled with a static cache", script.rate(cache_implementation="static"), "tokens/s"


def autoawq(script: Script, label: str) -> Rows:
    """AutoAWQ's own loader does not run on transformers 5, so its layers take the tensors that ours has loaded."""
    compat_patches.undo()
    layer_class = import_layers("awq.modules.linear.gemm").WQLinear_GEMM
    for name, ours in list(script.model.named_modules()):
        if isinstance(ours, QuantizedLinear):
            theirs = layer_class(4, ours.layout.group_size, ours.in_features, ours.out_features, False, "meta")
            theirs.load_state_dict(ours.state_dict(), assign=True)
            script.model.set_submodule(name, theirs)
    script.seconds()
    yield None
    yield label, script.rate(), "tokens/s"


def disable(patch_id: str) -> None:
    os.environ["COMPAT_PATCHES_DISABLE"] = patch_id
    compat_patches.apply()


class Job(NamedTuple):
    label: str
    rows: Callable[[Script, str], Rows]
    method: str = "awq"
    model: str = LLAMA


JOBS = {
    "cold": Job("AWQ", cold_cache),
    "awq": Job("AWQ", every_use),
    "gptq": Job("GPTQ", greedy, "gptq"),
    "act-order": Job("GPTQ, act-order", greedy, "act-order"),
    "nf4": Job("bitsandbytes' NF4", greedy, "nf4"),
    "nvfp4": Job("NVFP4", greedy, "nvfp4"),
    "mxfp4": Job("MXFP4", greedy, "mxfp4"),
    "fp8": Job("FP8", greedy, "fp8"),
    "int8": Job("int8", greedy, "int8"),
    "qwen3-4b": Job("Qwen3-4B, AWQ", greedy, "awq", "Qwen3-4B"),
    "moe": Job("Qwen3-30B-A3B, GPTQ", with_prompts, "gptq", "Qwen3-30B-A3B"),
    "eager": Job("AWQ, `fast-generate` off", eager),
    "fp16": Job("fp16", fp16, "fp16"),
    "autoawq": Job("AutoAWQ's layers, without the import", autoawq),
    **{name.lower(): Job(name, with_prompts, method, name) for name, (_, method, *_) in FAMILIES.items()},
    "qwen3-vl-8b": Job("Qwen3-VL-8B", with_a_picture, "gptq", "Qwen3-VL-8B"),
}


NEEDS = {"autoawq": "awq", "nf4": "bitsandbytes"}


def work(name: str, folder: Path, triton_cache: Path, parent: Connection) -> None:
    os.environ["TRITON_CACHE_DIR"] = str(triton_cache)
    transformers.logging.disable_progress_bar()
    rows = JOBS[name].rows(Script(folder), JOBS[name].label)
    parent.send(next(rows))
    parent.recv()
    parent.send(list(rows))


def start(name: str, temporary: Path) -> Connection:
    """The jobs that are timed from their first call share a Triton cache, which the first of them fills."""
    job, context = JOBS[name], multiprocessing.get_context("spawn")
    cache = temporary / (
        "cache" if job.rows in (cold_cache, every_use, greedy, with_prompts, with_a_picture) else f"cache-{name}"
    )
    ours, theirs = context.Pipe()
    context.Process(target=work, args=(name, temporary / f"{job.model}-{job.method}", cache, theirs)).start()
    return ours


def measure(names: list[str], temporary: Path) -> Rows:
    def write_and_start(model: str, method: str) -> dict[str, Connection]:
        folder = temporary / f"{model}-{method}"
        if model in FAMILIES:
            write_family(folder, model)
        else:
            write_checkpoint(folder, model, method)
        return {name: start(name, temporary) for name in names if JOBS[name][2:] == (method, model)}

    checkpoints = {(JOBS[name].model, JOBS[name].method) for name in names}
    with ThreadPoolExecutor(len(checkpoints)) as threads:
        workers = {name: end for ends in threads.map(write_and_start, *zip(*checkpoints)) for name, end in ends.items()}
    for worker in workers.values():
        worker.recv()
    for name in names:
        workers[name].send("your turn")
        yield from workers[name].recv()


def plot(figures: dict[str, float], file: Path) -> None:
    import matplotlib.pyplot as plt

    shown = {caption: figures[label] for label, caption in reversed(PLOTTED.items()) if label in figures}
    _, axes = plt.subplots(figsize=(7, 2.2), layout="constrained")
    colours = ["tab:blue" if caption.endswith("with the import") else "tab:gray" for caption in shown]
    axes.bar_label(axes.barh(list(shown), list(shown.values()), color=colours), fmt="%.0f", padding=3)
    axes.set(xlabel="tokens/s over the whole call", title=f"model.generate(), {LLAMA}, {torch.cuda.get_device_name()}")
    axes.spines[["top", "right"]].set_visible(False)
    plt.savefig(file, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=JOBS, help="each holds its model on the GPU and on disk till the end"
    )
    parser.add_argument("--plot", type=Path, help="draws the README's plot into this file")
    options = parser.parse_args()
    names = options.only or [name for name in JOBS if installed(NEEDS.get(name, "torch"))]
    print(f"{machine()}, transformers {transformers.__version__}\n\n| {LLAMA} unless named | |\n|---|---|")
    figures = {}
    large = [] if options.only else [name for name in names if JOBS[name].model in FAMILIES]
    for together in ([name for name in names if name not in large], *([name] for name in large)):
        with tempfile.TemporaryDirectory() as temporary:
            for label, figure, unit in measure(together, Path(temporary)):
                figures[label] = figure
                print(f"| {label} | {figure:,.{int(unit == 's')}f} {unit} |", flush=True)
    if options.plot:
        plot(figures, options.plot)


if __name__ == "__main__":
    main()
