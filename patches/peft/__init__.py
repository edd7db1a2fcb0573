from compat_patches.record import Patch

PATCHES = (
    Patch(
        id="peft.quantized-lora",
        symptom="ValueError: Target module WQLinear_GEMM(...) is not supported.",
        cause="PEFT supports only gptqmodel's layers. It dropped AutoAWQ's and auto-gptq's, and does not know ours.",
        upstream="https://github.com/huggingface/peft/blob/main/src/peft/tuners/lora/gptq.py",
        fixes={
            "peft.tuners.lora.gptq": "quantized_lora:accept_layers",
            "peft.tuners.tuners_utils": "quantized_lora:count_as_linear",
            "peft.utils.transformers_weight_conversion": "quantized_lora:keep_targets",
        },
        probe=".probes.loading:quantized_lora",
        errors=(
            "Target module WQLinear_GEMM(*) is not supported",
            "Target module QuantLinear(*) is not supported",
            "Target module QuantizedLinear(*) is not supported",
        ),
    ),
)
