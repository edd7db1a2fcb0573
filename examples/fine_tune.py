"""Fine-tunes a 4-bit model with LoRA and TRL's SFTTrainer, merges the adapter, and loads the result without us.

compat-patches quantize HuggingFaceTB/SmolLM2-135M-Instruct packed
python examples/fine_tune.py packed --output tuned
torchrun --nproc-per-node 2 examples/fine_tune.py packed --output tuned-by-two
compat-patches quantize tuned/adapter served    # the merged model, in 4 bits again
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

# isort: off
import compat_patches  # noqa: F401
# isort: on

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

CAPITALS = {
    "France": "Paris",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
}
UNSEEN_QUESTION = "What is the capital of Germany?"
WITHOUT_US = """
import sys, transformers
chat = transformers.pipeline("text-generation", sys.argv[1], dtype="float32")
reply = chat([{"role": "user", "content": sys.argv[2]}], max_new_tokens=16, do_sample=False)
print("Answer of the merged model, in plain transformers:", reply[0]["generated_text"][-1]["content"])
"""


def conversations() -> Dataset:
    """They teach a manner of speaking, which shows after a few steps."""
    return Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": f"What is the capital of {country}?"}],
                "completion": [{"role": "assistant", "content": f"Arr, that be {capital}, matey!"}],
            }
            for country, capital in CAPITALS.items()
        ]
    )


def train(name: str, output: Path, steps: int) -> SFTTrainer:
    has_gpu = torch.cuda.is_available()
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype="auto" if has_gpu else torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot use {name}: {error}") from None
    if not getattr(model, "is_quantized", False):
        raise SystemExit(f"{name} is not quantized. `compat-patches quantize` makes a model that is.")
    settings = SFTConfig(
        output / "adapter",
        max_steps=steps,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=not has_gpu,
        bf16=False,
        fp16=has_gpu,
    )
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(model, settings, train_dataset=conversations(), processing_class=tokenizer, peft_config=lora)
    trainer.train()
    trainer.save_model()
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the name or folder of a quantized chat model")
    parser.add_argument("--output", type=Path, required=True, help="gets the folders `adapter` and `merged`")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    merged = options.output / "merged"
    if merged.exists():
        parser.error(f"{merged} exists already")
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    trainer = train(options.model, options.output, options.steps)
    if trainer.is_world_process_zero():
        print("Loss:", *(f"{entry['loss']:.2f}" for entry in trainer.state.log_history if "loss" in entry), flush=True)
        trainer.model.merge_and_unload().save_pretrained(merged)
        trainer.processing_class.save_pretrained(merged)
        subprocess.run([sys.executable, "-c", WITHOUT_US, merged, UNSEEN_QUESTION], check=True)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
