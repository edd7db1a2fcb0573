from contextlib import nullcontext

import bitsandbytes as bnb
import pytest
import torch
import transformers

from compat_patches.patches.probes.bitsandbytes import load
from compat_patches.patches.probes.tiny import tiny_model
from tests.conftest import GPUS

IS_FIVE = int(transformers.__version__.split(".")[0]) >= 5
needs_five = pytest.mark.skipif(not IS_FIVE, reason="needs transformers 5")
can_load = pytest.mark.skipif(
    not GPUS and transformers.__version__ < "4.57", reason="needs a GPU, or a transformers that quantizes on the CPU"
)
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
INT8 = {"load_in_8bit": True}


def saved(folder, family="llama", stacked=False, **settings):
    model = tiny_model(family, **settings).half()
    for name, parameter in model.named_parameters():
        if ".experts." in name and name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder, **({"save_original_format": False} if stacked else {}))
    return folder


def quantized(folder, settings=NF4, dtype=torch.float16, **options):
    model = load(folder, dtype, quantization_config=transformers.BitsAndBytesConfig(**settings), **options)
    return without_repacking(model)


def without_repacking(model):
    """On some CPUs, bitsandbytes' own forward would repack the weights, and then compute in bfloat16."""
    for layer in layers_of(model).values():
        layer.support_avx512bf16_for_cpu = False
    return model


def without_compiling():
    """On the CPU, recent releases of bitsandbytes compile their dequantizer for each shape."""
    return torch.compiler.set_stance("force_eager") if hasattr(torch.compiler, "set_stance") else nullcontext()


def layers_of(model):
    kinds = (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, kinds)}
