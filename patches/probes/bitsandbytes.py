from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from compat_patches.record import CannotCheck

from .conditions import assert_close, best_device, upstream
from .generation import fast_generate
from .tiny import assert_logits, logits, tiny_model


def fast_kernel() -> None:
    fast_generate(lambda: _quantized(_dense_folder("llama"), load_in_4bit=True, bnb_4bit_compute_dtype="float16"))


def weight_only_int8() -> None:
    weight, x = torch.randn(64, 128).half(), torch.randn(8, 128).half()
    layer = upstream("bitsandbytes").nn.Linear8bitLt(128, 64, bias=False, has_fp16_weights=False).eval()
    layer.weight.data = weight
    layer.to(best_device())
    dense = layer.weight.data.cpu() * layer.weight.SCB.cpu()[:, None] / 127
    assert_close(layer(x.to(best_device())), x.float() @ dense.T, "the product")


def experts() -> None:
    folder = _dense_folder("mixtral")
    model, dense = _quantized(folder, load_in_4bit=True, bnb_4bit_quant_type="nf4"), load(folder)
    share = _bytes_of_experts(model) / _bytes_of_experts(dense)
    assert share < 0.5, f"the experts hold {share:.0%} of their dense bytes"


def moe_checkpoints() -> None:
    _require_bitsandbytes()
    folder = Path(tempfile.mkdtemp())
    expected = write_as_transformers_4(folder, "mixtral")
    assert_logits(logits(load(folder)), expected, "the checkpoint")


def saving() -> None:
    _require_bitsandbytes()
    first, second = (Path(tempfile.mkdtemp()) for _ in range(2))
    expected = write_as_transformers_4(first, "llama")
    load(first).save_pretrained(second)
    assert_logits(logits(load(second)), expected, "the model that was saved again")


def keywords() -> None:
    _require_bitsandbytes()
    model = load(_dense_folder("llama"), load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert model.model.layers[0].mlp.up_proj.weight.quant_state.quant_type == "nf4", "a keyword was ignored"


def write_as_transformers_4(folder: Path, family: str, **settings: Any) -> Tensor:
    """An NF4 checkpoint in which every matrix of a decoder layer is packed, routers too. Returns its right logits."""
    functional = upstream("bitsandbytes.functional")
    tiny_model(family, **settings).half().save_pretrained(folder)
    weights = folder / "model.safetensors"
    dense, packed = {key: tensor.clone() for key, tensor in load_file(weights).items()}, {}
    for key, weight in dense.items():
        packed[key] = weight
        if ".layers." in key and weight.dim() == 2:
            packed[key], state = functional.quantize_4bit(weight.to(best_device()), quant_type="nf4")
            packed.update({f"{key}.{name}": tensor for name, tensor in state.as_dict(packed=True).items()})
            dense[key] = functional.dequantize_4bit(packed[key], state)
    save_file(dense, weights, {"format": "pt"})
    expected = logits(load(folder, torch.float32))

    save_file({key: tensor.clone() for key, tensor in packed.items()}, weights, {"format": "pt"})
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return expected


def load(folder: Path, dtype: torch.dtype = torch.float16, **options: Any) -> Any:
    options = {"torch_dtype": dtype, "device_map": best_device(), **options}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def _require_bitsandbytes() -> None:
    upstream("bitsandbytes")
    if best_device() == "cpu" and transformers.__version__ < "4.57":
        raise CannotCheck("needs a GPU, or transformers 4.57")


def _dense_folder(family: str) -> Path:
    folder = Path(tempfile.mkdtemp())
    tiny_model(family).half().save_pretrained(folder)
    return folder


def _quantized(folder: Path, **settings: Any) -> Any:
    _require_bitsandbytes()
    return load(folder, quantization_config=transformers.BitsAndBytesConfig(**settings))  # type: ignore[no-untyped-call]


def _bytes_of_experts(model: Any) -> int:
    return sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name)
