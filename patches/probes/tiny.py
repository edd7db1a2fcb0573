"""Tiny random models and 4-bit checkpoints, made without a download and without a quantization library."""

from __future__ import annotations

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from compat_patches.record import CannotCheck

GROUP_SIZE = 32
TOKENS = torch.arange(3, 51).reshape(2, 24) * 7 % 120 + 3
ROUNDING_NOISE = 0.4  # random weights have no redundancy, so four bits cost them far more than a trained model

# Families spell their sizes differently. Each takes the ones that it knows.
_SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_NEAR_TIES = 2  # of the 48 tokens
_IN_A_LAYER = re.compile(r"\.\d+\..*\.weight$")


def tiny_model(family: str = "llama", **settings: Any) -> Any:
    """A two-layer float32 causal model of this `model_type`. The same arguments give the same weights."""
    if family not in transformers.CONFIG_MAPPING:
        raise CannotCheck(f"this transformers has no {family}")
    usual = transformers.AutoConfig.for_model(family)
    known = {*vars(usual), *usual.attribute_map}
    sizes = {name: size for name, size in _SIZES.items() if name in known}
    config = transformers.AutoConfig.for_model(family, **{**sizes, **settings})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).eval()  # type: ignore[no-untyped-call]


def write_checkpoint(folder: Path, method: str = "awq", family: str = "llama", **settings: Any) -> Tensor:
    """Writes a 4-bit "awq" or "gptq" checkpoint as the Hub holds them, and returns its right logits for TOKENS.

    Routers and the head stay in float16, and the config does not say so.
    """
    tiny_model(family, **settings).half().save_pretrained(folder)
    weights = folder / "model.safetensors"
    dense, packed = load_file(weights), {}
    for key, weight in list(dense.items()):
        if _IN_A_LAYER.search(key) and weight.dim() == 2 and not any(size % GROUP_SIZE for size in weight.shape):
            tensors, dense[key] = quantize(weight, method)
            packed.update({key.removesuffix("weight") + name: tensor for name, tensor in tensors.items()})
        else:
            dense[key] = packed[key] = weight.clone()  # the file is about to change under its memory map
    save_file(dense, weights, {"format": "pt"})
    expected = logits(transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32))

    save_file(packed, weights, {"format": "pt"})
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": method, "bits": 4, "group_size": GROUP_SIZE}
    if method == "awq":
        config["quantization_config"].update(version="gemm", zero_point=True)
    (folder / "config.json").write_text(json.dumps(config))
    return expected


def quantize(weight: Tensor, method: str) -> tuple[dict[str, Tensor], Tensor]:
    """Rounds an [outputs, inputs] weight to 4 bits. Returns the packed tensors, and the weight that they stand for."""
    groups = weight.T.float().reshape(-1, GROUP_SIZE, len(weight))
    low, high = groups.amin(1).clamp(max=0), groups.amax(1).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-4).half()
    zeros = (-low / scales).round().clamp(1, 15)  # auto-gptq's own layers misread a zero point of 0
    codes = ((groups / scales[:, None]).round() + zeros[:, None]).clamp(0, 15)
    exact = ((codes - zeros[:, None]) * scales[:, None]).flatten(0, 1).T.contiguous()
    codes = codes.flatten(0, 1)
    if method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {"qweight": _pack(codes, order), "qzeros": _pack(zeros, order)}
    else:
        order, g_idx = list(range(8)), torch.arange(len(codes), dtype=torch.int32) // GROUP_SIZE
        tensors = {"qweight": _pack(codes.T, order).T.contiguous(), "qzeros": _pack(zeros - 1, order), "g_idx": g_idx}
    return {**tensors, "scales": scales}, exact


def _pack(codes: Tensor, order: list[int]) -> Tensor:
    fields = codes.long().reshape(len(codes), -1, 8)[..., order]
    return (fields << torch.arange(0, 32, 4)).sum(-1).int()


def logits(model: Any) -> Tensor:
    with torch.no_grad():
        output: Tensor = model(TOKENS.to(next(model.parameters()).device)).logits
    return output.float().cpu()


def logit_error(got: Tensor, expected: Tensor) -> float:
    """The largest of the tokens' relative errors, once two near ties in an MoE router are excused.

    Rounding can flip such a tie. That changes its token, and by a fraction as much the later ones that attend to it.
    """
    errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
    if not errors.isfinite().all():
        return float("inf")
    excused = torch.zeros_like(errors)
    for place in errors.flatten().topk(_NEAR_TIES).indices.tolist():
        sequence, token = divmod(place, errors.shape[1])
        excused[sequence, token:].clamp_(min=errors[sequence, token] / 5)
        excused[sequence, token] = errors[sequence, token]
    return float((errors - excused).max())


def assert_logits(got: Tensor, expected: Tensor, whose: str, limit: float = 0.02) -> None:
    error = logit_error(got, expected)
    assert error < limit, f"the logits of {whose} are off by {error:.1%}"


def assert_experts_packed(model: Any) -> None:
    """For a model of one block of four experts."""
    packed = [name for name in model.state_dict() if ".experts." in name and name.endswith(".qweight")]
    assert len(packed) == 12, f"{len(packed)} of the experts' 12 layers are quantized"


def tiny_tokenizer() -> Any:
    """One token for each printable character."""
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {token: number for number, token in enumerate(["<pad>", "<s>", "</s>", *map(chr, range(2, 127))])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )


def save_tiny_model(family: str = "llama", **settings: Any) -> str:
    """Returns its folder. A few channels are much louder than the rest, as in a real model, so AWQ has work to do."""
    model, folder = tiny_model(family, **settings), tempfile.mkdtemp()
    model.get_input_embeddings().weight.data[:, ::8] *= 10
    model.half().save_pretrained(folder)
    return folder
