"""A 4-bit model with Qwen2.5-0.5B's shape on the CPU, against the same weights dense in the same dtype."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import compat_patches
from tests.oracle import relative_error

from . import real_shapes

MODEL, PROMPTS, PROMPT_REPEATS = "Qwen2.5-0.5B", (32, 128, 512), 5
CASES = {
    "AWQ, float32": ("awq", torch.float32, "auto"),
    "GPTQ, float32": ("gptq", torch.float32, "auto"),
    "AWQ, float16": ("awq", torch.float16, "auto"),
    "AWQ, bfloat16": ("awq", torch.bfloat16, "auto"),
    "AWQ, float32, on plain torch": ("awq", torch.float32, "torch"),
}


class Step(NamedTuple):
    seconds: float
    logits: Tensor


def timed(model: nn.Module, ids: Tensor, **options: Any) -> tuple[Step, Any]:
    """One thread is timed by the CPU's clock, which stops while another process has the core."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    out = model(ids, **options)
    return Step(clock() - start, out.logits[0, -1].clone()), out.past_key_values


def decoding(model: nn.Module, tokens: Tensor) -> Iterator[Step]:
    """The shortest prompt, and then one token at a time."""
    cache = None
    for ids in (tokens[:, : PROMPTS[0]], *tokens[:, PROMPTS[0] :].split(1, 1)):
        step, cache = timed(model, ids, past_key_values=cache, use_cache=True)
        yield step


def cell(pairs: Iterable[tuple[Step, Step]], summary: Callable[[list[float]], float]) -> str:
    ours, dense = (summary([step.seconds for step in each]) for each in zip(*pairs))
    return f"{dense / ours:.2f} ({ours * 1e3:.0f} / {dense * 1e3:.0f})"


@torch.no_grad()
def compare(folder: Path, dtype: torch.dtype, new_tokens: int) -> list[str]:
    """The two models take turns, so that whatever else the machine does slows both."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    ours, dense = load(folder, torch_dtype=dtype), load(folder, torch_dtype=torch.float32).dequantize()
    tokens = torch.randint(ours.config.vocab_size, (1, PROMPTS[0] + 1 + new_tokens))
    exact = dense(tokens).logits[0, PROMPTS[0] + 1 :]
    dense.to(dtype)
    (first, _), _, *pairs = zip(decoding(ours, tokens), decoding(dense, tokens))
    cells = [cell(pairs, statistics.median)]
    # Without instructions for float16, torch's dense product takes minutes for a long prompt.
    for length in PROMPTS[:1] if dtype is torch.float16 else PROMPTS:
        prompt = torch.randint(ours.config.vocab_size, (1, length))
        turns = [[timed(model, prompt, logits_to_keep=1)[0] for model in (ours, dense)] for _ in range(PROMPT_REPEATS)]
        cells.append(cell(map(tuple, turns), min))
    errors = (relative_error(torch.stack([step.logits for step in each]), exact) for each in zip(*pairs))
    return [
        *cells,
        *[""] * (1 + len(PROMPTS) - len(cells)),
        f"{first.seconds:.1f}",
        " / ".join(map("{:.1e}".format, errors)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1, help="(default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=24, help="how many to time (default: %(default)s)")
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    arguments = parser.parse_args()
    if arguments.threads < 1 or arguments.tokens < 1:
        parser.error("--threads and --tokens must be positive")
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    print(f"{torch.backends.cpu.get_cpu_capability()}, {arguments.threads} thread(s), torch {torch.__version__}\n")
    print("Each speed-up over the dense model is followed by the milliseconds of ours and of that.\n")
    columns = ["One token", *(f"Prompt of {length}" for length in PROMPTS), "First call, s", "Error, ours / dense"]
    print(f"| Model | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 1) + "|")
    for name, (method, dtype, kernels) in CASES.items():
        if arguments.only not in name:
            continue
        os.environ["COMPAT_PATCHES_KERNELS"] = kernels
        compat_patches.apply()
        with tempfile.TemporaryDirectory() as folder:
            real_shapes.write_checkpoint(Path(folder), MODEL, method)
            print(f"| {name} | {' | '.join(compare(Path(folder), dtype, arguments.tokens))} |", flush=True)


if __name__ == "__main__":
    main()
