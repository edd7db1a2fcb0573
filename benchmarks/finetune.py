"""One LoRA step on a real model's shape, packed and in fp16: forward, backward and AdamW, with gradient checkpointing.

The fp16 model is the packed one, dequantized. bitsandbytes' NF4 is compared with itself without our patches instead.
The two take turns, since a short step depends on the host's load.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import compat_patches

from .real_shapes import MODELS, write_checkpoint
from .timing import machine, wall_seconds

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


class Training:
    """An MoE model gets adapters on its attention only, and any other on every linear layer."""

    def __init__(self, folder: Path, is_dense: bool, rank: int, is_patched: bool = True) -> None:
        self.switch = compat_patches.apply if is_patched else compat_patches.undo
        self.switch()
        before = torch.cuda.memory_allocated()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float16, device_map="cuda")
        model = model.dequantize() if is_dense else model
        model.gradient_checkpointing_enable({"use_reentrant": False})
        targets = ATTENTION if hasattr(model.config, "num_experts") else "all-linear"
        self.model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=targets)).train()
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 1e-5)
        self.step(64)  # which compiles the kernels, and gives the optimizer its state
        gc.collect()
        self.resident = torch.cuda.memory_allocated() - before

    def step(self, length: int) -> None:
        tokens = torch.randint(3, self.model.config.vocab_size, (1, length), device=self.model.device)
        self.model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self, length: int) -> float:
        self.switch()
        return wall_seconds(lambda: self.step(length))

    def peak_gibibytes(self, length: int) -> float:
        """Without what the other model holds."""
        self.switch()
        others = torch.cuda.memory_allocated() - self.resident
        torch.cuda.reset_peak_memory_stats()
        self.step(length)
        return (torch.cuda.max_memory_allocated() - others) / 2**30


def compare(packed: Training, dense: Training, length: int, steps: int) -> str:
    peaks = [training.peak_gibibytes(length) for training in (packed, dense)]
    turns = [[training.seconds(length) for training in (packed, dense)] for _ in range(steps)]
    ours, fp16 = (length / statistics.median(seconds) for seconds in zip(*turns))
    return f"{length:,} | {ours:,.0f} | {fp16:,.0f} | {ours / fp16:.2f} | {peaks[0]:.2f} GiB | {peaks[1]:.2f} GiB"


def allocate_workspaces() -> None:
    """cuBLAS keeps some for the forward and for the backward thread, which would count against the first model."""
    layer = torch.nn.Linear(64, 64, device="cuda", dtype=torch.float16)
    layer(layer(layer.weight)).sum().backward()


def print_profile(training: Training, length: int) -> None:
    with torch.profiler.profile() as profile:
        training.seconds(length)
    events = profile.key_averages()
    for side, column in (("host", "self_cpu_time_total"), ("GPU", "self_device_time_total")):
        own = [event for event in events if (event.device_type.name == "CPU") == (side == "host")]
        print(f"{side}: {sum(getattr(event, column) for event in own) / 1e3:.0f} ms")
        for event in sorted(own, key=lambda event: -getattr(event, column))[:7]:
            print(f"  {getattr(event, column) / 1e3:7.1f} ms {event.count:6} x {event.key[:60]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=MODELS, default="Llama-3-8B")
    parser.add_argument("--method", choices=["awq", "gptq", "nf4", "nvfp4", "fp8"], default="awq")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--rank", type=int, default=16, help="of the adapter")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 4096], help="in the one sequence of a step")
    parser.add_argument("--steps", type=int, default=7, help="of which the median counts")
    parser.add_argument("--profile", action="store_true", help="also say where the shortest step's time goes")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs an NVIDIA GPU")
    layers = options.layers or MODELS[options.model]["num_hidden_layers"]
    allocate_workspaces()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), options.model, options.method, num_hidden_layers=layers)
        packed, is_bnb = Training(Path(folder), False, options.rank), options.method == "nf4"
        dense, other = Training(Path(folder), not is_bnb, options.rank, not is_bnb), "alone" if is_bnb else "fp16"
    print(f"{machine()}, transformers {transformers.__version__}, PEFT {peft.__version__}\n")
    print(f"| Model | Tokens | Ours, tokens/s | {other} | Ratio | Peak, ours | Peak, {other} |\n{'|---' * 7}|")
    model = f"{options.model}, {layers} layers, rank {options.rank}"
    for length in options.tokens:
        print(
            f"| {model} | {compare(packed, dense, length, options.steps)} |",
            flush=True,
        )
    if options.profile:
        for name, training in (("ours", packed), (other, dense)):
            print(f"\n{name}")
            print_profile(training, min(options.tokens))


if __name__ == "__main__":
    main()
