"""Packs a chat model into AutoAWQ's 4-bit layers, saves it, loads it with `from_pretrained`, and prints the report.

It answers a question before saving and after loading. A model that is quantized already is only loaded.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

# isort: off
import compat_patches.cli  # before awq, which does not import without it on some stacks. `cli` prints the report
# isort: on

import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

GROUP_SIZE = 32
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
DEVICE, DTYPE = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)


def pack(codes: torch.Tensor) -> torch.Tensor:
    """Eight 4-bit columns to each int32, in AWQ's order."""
    fields = codes.long().unflatten(1, (-1, 8))[..., AWQ_ORDER]
    return (fields << torch.arange(0, 32, 4, device=codes.device)).sum(-1).int()


def quantize(linear: torch.nn.Linear) -> WQLinear_GEMM:
    """Rounds to the nearest code. AWQ's calibration would be more accurate, but needs a data set and minutes."""
    groups = linear.weight.T.float().reshape(-1, GROUP_SIZE, linear.out_features)
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-5).half()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)

    layer = WQLinear_GEMM(4, GROUP_SIZE, linear.in_features, linear.out_features, linear.bias is not None, "cpu")
    layer.qweight, layer.qzeros, layer.scales = pack(codes.flatten(0, 1)), pack(zeros[:, 0]), scales[:, 0]
    if linear.bias is not None:
        layer.bias = linear.bias.data
    return layer


def quantize_model(model: PreTrainedModel) -> int:
    """Replaces every linear layer that fits the layout, but for the output head. Returns how many."""
    linears = {
        name: module
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear
        and module is not model.get_output_embeddings()
        and module.in_features % GROUP_SIZE == 0
        and module.out_features % 8 == 0
    }
    for name, linear in linears.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, quantize(linear))
    model.config.quantization_config = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": GROUP_SIZE}
    return len(linears)


def load(name: str | Path) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, torch_dtype=DTYPE).to(DEVICE)


def answer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str) -> str:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt").input_ids.to(DEVICE)
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=32, do_sample=False)
    return tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True)


@torch.no_grad()
def run(name: str, question: str, folder: Path) -> None:
    try:
        model, tokenizer = load(name), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot use {name}: {error}") from None
    if not getattr(model, "is_quantized", False):
        count = quantize_model(model)
        if not count:
            raise SystemExit(f"{name} has no torch.nn.Linear layer that AWQ's layout can hold.")
        print(f"Packed {count} layers of {name} into WQLinear_GEMM, on {DEVICE}.")
        print("Answer from AutoAWQ's layers:", answer(model.to(DEVICE), tokenizer, question))
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        del model
        model = load(folder)
    print("Answer after from_pretrained:", answer(model, tokenizer, question), end="\n\n")
    compat_patches.cli.main(["report"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--question", default="What is the capital of France?")
    parser.add_argument("--output", type=Path, help="a new folder to keep the 4-bit model in")
    options = parser.parse_args()
    if options.output and options.output.exists():
        parser.error(f"{options.output} exists already")
    with tempfile.TemporaryDirectory() as temporary:
        run(options.model, options.question, options.output or Path(temporary))


if __name__ == "__main__":
    main()
