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


def read_weights() -> None:
    _require_bitsandbytes()
    folder, settings = tempfile.mkdtemp(), transformers.BitsAndBytesConfig(load_in_8bit=True)  # type: ignore[no-untyped-call]
    dense = _ReadsAWeight(transformers.LlamaConfig(hidden_size=64, tie_word_embeddings=False))
    dense.save_pretrained(folder)
    options: Any = {"torch_dtype": torch.float16, "device_map": best_device(), "quantization_config": settings}
    model, x = _ReadsAWeight.from_pretrained(folder, **options), torch.randn(8, 64)
    assert_close(model(x.half().to(best_device())), dense(x), "the product with the router's weight")


def merge() -> None:
    bnb, peft = upstream("bitsandbytes"), upstream("peft")
    if not peft_can_merge():
        raise CannotCheck("this PEFT needs a GPU to merge")
    torch.manual_seed(0)
    base: Any = torch.nn.Sequential(bnb.nn.Linear4bit(256, 256, bias=False, quant_type="nf4")).to(best_device())
    base.is_loaded_in_4bit = True

    def values() -> Tensor:
        return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)  # type: ignore[no-any-return]

    layer, config = base[0], peft.LoraConfig(r=8, lora_alpha=0.1, target_modules=["0"], init_lora_weights=False)
    before, model = values(), peft.get_peft_model(base, config)
    change = base[0].get_delta_weight("default").detach()
    model.merge_and_unload()
    kept = float(((values() - before) * change).sum() / change.square().sum())
    assert abs(kept - 1) < 0.1, f"the merged weight holds {kept:.0%} of the adapter"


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


def peft_can_merge() -> bool:
    weight = upstream("bitsandbytes").nn.Params4bit(torch.ones(2, 64), quant_type="nf4", compress_statistics=False)
    weight = weight.to(best_device())
    try:
        upstream("peft.utils.integrations").dequantize_bnb_weight(weight, weight.quant_state)
    except (RuntimeError, AssertionError):  # an old one moves the weight to a GPU first
        return False
    return True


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


class _ReadsAWeight(transformers.PreTrainedModel):  # type: ignore[no-untyped-call]
    """As LongCat's router does."""

    config_class = transformers.LlamaConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.router, self.lm_head = torch.nn.Linear(64, 64, bias=False), torch.nn.Linear(64, 64)
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x.float(), self.router.weight.float())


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
