"""Packs a chat model to 4 bits with `compat-patches quantize`, loads the result and asks it a question.

A model that is quantized already is only loaded.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import compat_patches.cli  # which also turns the patches on


def is_quantized(name: str) -> bool:
    try:
        return hasattr(AutoConfig.from_pretrained(name), "quantization_config")
    except (OSError, ValueError):  # an adapter, or a mistake that `quantize` will name
        return False


def answer(name: str, question: str) -> str:
    model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
    tokenizer = AutoTokenizer.from_pretrained(name)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        question = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer(question, add_special_tokens=not tokenizer.chat_template, return_tensors="pt").input_ids
    tokens = tokens.to(model.device)
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=32, do_sample=False)
    return tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--question", default="What is the capital of France?")
    parser.add_argument("--output", type=Path, help="a folder to keep the 4-bit model in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        packed = options.model
        if not is_quantized(options.model):
            packed = str(options.output or temporary)
            if exit_code := compat_patches.cli.main(["quantize", options.model, packed]):
                raise SystemExit(exit_code)
        print(f"Question: {options.question}\nAnswer: {answer(packed, options.question)}")


if __name__ == "__main__":
    main()
