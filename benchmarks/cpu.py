"""One token of a 4-bit model with Qwen2.5-0.5B's shape on the CPU, against the same weights dense in float32."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn

import compat_patches
from tests.oracle import relative_error

from . import real_shapes

MODEL, PROMPT_TOKENS = "Qwen2.5-0.5B", 32
CASES = {
    "AWQ, float32": ("awq", torch.float32, "auto"),
    "GPTQ, float32": ("gptq", torch.float32, "auto"),
    "AWQ, bfloat16": ("awq", torch.bfloat16, "auto"),
    "AWQ, float32, plain torch": ("awq", torch.float32, "torch"),
    "GPTQ, float32, plain torch": ("gptq", torch.float32, "torch"),
}


class Step(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    logits: Tensor


def steps(model: nn.Module, tokens: Tensor) -> Iterator[Step]:
    """The prompt, and then one token at a time."""
    cache = None
    for ids in (tokens[:, :PROMPT_TOKENS], *tokens[:, PROMPT_TOKENS:].split(1, 1)):
        cpu, wall = time.process_time(), time.perf_counter()
        out = model(ids, past_key_values=cache, use_cache=True)
        cache = out.past_key_values
        yield Step(time.process_time() - cpu, time.perf_counter() - wall, out.logits[0, -1].clone())


def compare(folder: Path, dtype: torch.dtype, new_tokens: int) -> list[str]:
    """The two models take turns, so that whatever else the machine does slows both."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    ours, dense = load(folder, torch_dtype=dtype), load(folder, torch_dtype=torch.float32).dequantize()
    tokens = torch.randint(ours.config.vocab_size, (1, PROMPT_TOKENS + new_tokens))
    with torch.no_grad():
        (first, _), _, *pairs = zip(steps(ours, tokens), steps(dense, tokens))
    our_steps, dense_steps = zip(*pairs)
    cells = []
    for clock in ("cpu_seconds", "wall_seconds"):
        own, theirs = (statistics.median(getattr(step, clock) for step in each) for each in (our_steps, dense_steps))
        cells += [f"{own * 1e3:.0f} / {theirs * 1e3:.0f}", f"{theirs / own:.2f}"]
    error = relative_error(*(torch.stack([step.logits for step in each]) for each in (our_steps, dense_steps)))
    return [*cells, f"{first.cpu_seconds:.1f}", f"{error:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1, help="(default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=24, help="how many to time (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.threads < 1 or arguments.tokens < 1:
        parser.error("--threads and --tokens must be positive")
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    print(f"{torch.backends.cpu.get_cpu_capability()}, {arguments.threads} thread(s), torch {torch.__version__}\n")
    columns = ["CPU ms, ours / dense", "Speed-up", "Wall ms", "Speed-up", "First call, CPU s", "Error of the logits"]
    print(f"| Model | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 1) + "|")
    for name, (method, dtype, kernels) in CASES.items():
        os.environ["COMPAT_PATCHES_KERNELS"] = kernels
        compat_patches.apply()
        with tempfile.TemporaryDirectory() as folder:
            real_shapes.write_checkpoint(Path(folder), MODEL, method)
            print(f"| {name} | {' | '.join(compare(Path(folder), dtype, arguments.tokens + 1))} |", flush=True)


if __name__ == "__main__":
    main()
