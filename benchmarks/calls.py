"""Every way of calling a model, with the import and with `transformers.fast-generate` off.

A time is the median of 30 calls, and comes with their sum, captures included. A prompt's length is one that the process
has not seen, within a factor of two of the stated one. A rate is over a whole call: the median of three.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import transformers

from .contenders import installed
from .generate import LLAMA, disable, lengths_around
from .real_shapes import write_checkpoint
from .timing import machine, wall_seconds

CALLS, PROMPT = 30, 128
MOE = "Qwen3-30B-A3B"
AS_QWEN_SHIPS = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


class Script:
    """Each method gives one cell of the table."""

    def __init__(self, folder: Path) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype="auto", device_map="cuda")
        self.model.generation_config.update(eos_token_id=None, pad_token_id=0)  # so every text has its full length
        self.tokens = 256  # new ones

    def first_token(self, length: int) -> str:
        return times([partial(self._generate, text(1, each), 1) for each in lengths_around(length)])

    def forward_pass(self) -> str:
        with torch.no_grad():
            return times([partial(self.model, text(1, 64)) for _ in range(CALLS)])

    def own_loop(self) -> str:
        @torch.no_grad()
        def loop() -> None:
            tokens, cache = text(1, PROMPT), transformers.DynamicCache()
            for _ in range(self.tokens):
                tokens = self.model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)
                tokens.item()

        return rate(self.tokens, loop)

    def generate(self, batch: int = 1, **options: object) -> str:
        return rate(batch * self.tokens, lambda: self._generate(text(batch, PROMPT), self.tokens, **options))

    def prompt_lookup(self, is_accepted: bool) -> str:
        """With a head of zeros the model writes token 0. The prompt decides what seems to follow that."""
        prompt, head = text(1, PROMPT), self.model.lm_head.weight.data
        prompt[:, : 12 if is_accepted else 2], kept = 0, head.clone()
        head.zero_()
        cell = rate(self.tokens, lambda: self._generate(prompt, self.tokens, prompt_lookup_num_tokens=8))
        head.copy_(kept)
        return cell

    def threads(self) -> str:
        with ThreadPoolExecutor(8) as pool:
            return rate(
                8 * self.tokens, lambda: list(pool.map(self._generate, text(8, PROMPT)[:, None], [self.tokens] * 8))
            )

    def generate_batch(self) -> str:
        prompts = [text(1, 64 + 7 * number)[0].tolist() for number in range(32)]
        config = transformers.GenerationConfig(max_new_tokens=self.tokens // 2, eos_token_id=-1, pad_token_id=0)
        sizes = transformers.ContinuousBatchingConfig(num_blocks=96, max_batch_tokens=2048)
        return rate(
            32 * self.tokens // 2, lambda: self.model.generate_batch(prompts, config, sizes, progress_bar=False)
        )

    def rollouts(self) -> str:
        with self._in_training(), torch.autocast("cuda", self.model.dtype):
            return self.generate(8, do_sample=True, top_k=0)

    @contextmanager
    def _in_training(self) -> Iterator[None]:
        import peft

        adapter = peft.LoraConfig(r=16, target_modules=r".*_proj", init_lora_weights=False, task_type="CAUSAL_LM")
        prepared = peft.prepare_model_for_kbit_training(self.model, False)  # TRL turns checkpointing off for a rollout
        self.model = peft.get_peft_model(prepared, adapter).train()
        self.model.enable_input_require_grads()
        yield
        self.model = self.model.unload().eval()

    def _generate(self, prompt: torch.Tensor, tokens: int, **options: object) -> None:
        self.model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, **options)


def text(sequences: int, tokens: int) -> torch.Tensor:
    return torch.randint(3, 100_000, (sequences, tokens), device="cuda")


def times(calls: list[Callable[[], object]]) -> str:
    seconds = list(map(wall_seconds, calls))
    return f"{statistics.median(seconds) * 1e3:.1f} ms, {sum(seconds):.2f} s in all"


def rate(tokens: int, call: Callable[[], object]) -> str:
    return f"{tokens / statistics.median(wall_seconds(call) for _ in range(3)):,.0f} tokens/s"


# A row's name on the command line, its caption, and its cell.
ROWS: dict[str, tuple[str, Callable[[Script], str]]] = {
    "greedy": ("Plain `generate`", Script.generate),
    **{str(n): (f"First token after {n:,}", partial(Script.first_token, length=n)) for n in (128, 2048, 8192)},
    "forward": ("A forward pass of 64 tokens", Script.forward_pass),
    "loop": ("A user's own loop", Script.own_loop),
    "beams": ("4 beams", partial(Script.generate, num_beams=4)),
    "rejected": ("Prompt lookup, nothing accepted", partial(Script.prompt_lookup, is_accepted=False)),
    "accepted": ("Prompt lookup, all of 8 accepted", partial(Script.prompt_lookup, is_accepted=True)),
    "sampling": ("Sampling as Qwen ships it", partial(Script.generate, **AS_QWEN_SHIPS)),
    "threads": ("Eight threads with a request each", Script.threads),
    "batch": ("`generate_batch`, 32 requests", Script.generate_batch),
    "rollouts": ("GRPO's rollouts, batch 8, with LoRA", Script.rollouts),
}
_OF_THE_MOE = ("greedy", "128", "2048")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--models", nargs="+", choices=(LLAMA, MOE), default=(LLAMA, MOE))
    parser.add_argument("--layers", type=int, help="fewer than the model has, to see the host's share")
    parser.add_argument("--no-baseline", action="store_true", help="leaves out the eager column, which takes minutes")
    options = parser.parse_args()
    lacking = {"batch": not hasattr(transformers, "ContinuousBatchingConfig"), "rollouts": not installed("peft")}
    transformers.logging.disable_progress_bar()
    print(f"{machine()}, transformers {transformers.__version__}")
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            sizes = {"num_hidden_layers": options.layers} if options.layers else {}
            write_checkpoint(Path(folder), model, "awq" if model == LLAMA else "gptq", **sizes)
            script = Script(Path(folder))
        rows = [
            ROWS[name] for name in options.only if not lacking.get(name) and (model == LLAMA or name in _OF_THE_MOE)
        ]
        print(f"\n| {model} | With the import | Eager |\n|---|---|---|")
        cells = []
        for caption, cell in rows:
            cells.append(cell(script))
            if options.no_baseline:
                print(f"| {caption} | {cells[-1]} | |", flush=True)
        disable("transformers.fast-generate")
        script.tokens = 48
        for (caption, cell), fast in zip(() if options.no_baseline else rows, cells):
            print(f"| {caption} | {fast} | {cell(script)} |", flush=True)
        disable("")
        del script


if __name__ == "__main__":
    main()
