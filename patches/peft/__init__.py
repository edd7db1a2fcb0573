from compat_patches.record import Patch

PATCHES = (
    Patch(
        id="peft.broken-neighbours",
        symptom="LoRA on any model ends in an ImportError from AutoAWQ, auto-gptq or gptqmodel, which it does not use.",
        cause="PEFT imports each of them that is installed, and lets the failure through.",
        upstream="https://github.com/huggingface/peft/blob/main/src/peft/tuners/lora/awq.py",
        fixes={
            "peft.import_utils": "broken_neighbours:count_imported_libraries",
            **dict.fromkeys(
                ("peft.tuners.*.awq", "peft.tuners.*.gptq", "peft.utils.other"), "broken_neighbours:survive_moved_names"
            ),
        },
        probe=".probes.neighbours:broken_neighbours",
        errors=(
            "Found an incompatible version of gptqmodel",
            "Found an incompatible version of auto-gptq",
            "gptqmodel requires optimum version",
            "cannot import name '*' from 'gptqmodel",
        ),
        places=("peft/*from awq.", "peft/*from auto_gptq.", "peft/*from gptqmodel"),
    ),
    Patch(
        id="peft.quantized-lora",
        symptom="ValueError: Target module WQLinear_GEMM(...) is not supported.",
        cause="PEFT dropped AutoAWQ's and auto-gptq's layers. On the packed layers that it knows it offers little but "
        "plain LoRA, and cannot merge. It drops the experts' part of an adapter that was trained on the dense model.",
        upstream="https://github.com/huggingface/peft/blob/main/src/peft/tuners/lora/gptq.py",
        fixes={
            "peft.tuners.lora.gptq": "quantized_lora:accept_layers",
            "peft.tuners.tuners_utils": "adapters:install",
            "peft.tuners.*.layer": "adapters:show_dense_weight",
            "peft.tuners.*.model": "merging:install",
            "peft.tuners.lycoris_utils": "merging:install",
            "peft.utils.other": "adapters:treat_formats_alike",
            "peft.peft_model": "adapters:count_packed_weights",
            "peft.utils.save_and_load": "stacked_experts:convert_files",
            "peft.utils.transformers_weight_conversion": "stacked_experts:keep_targets",
            "transformers.integrations.peft": "stacked_experts:convert_for_transformers",
        },
        probe=".probes.loading:quantized_lora",
        errors=(
            "Target module WQLinear_GEMM(*) is not supported",
            "Target module QuantLinear(*) is not supported",
            "Target module QuantizedLinear(*) is not supported",
            "Cannot merge * layers when the model is gptq quantized",
        ),
        caveats=(
            (
                "Cannot merge * layers when the model is gptq quantized",
                "It cures `merge_and_unload()`, which then gives a dense model. `merge_adapter()` stays refused. "
                "For a merged model that is packed, run `compat-patches quantize ADAPTER OUTPUT`.",
            ),
        ),
    ),
    Patch(
        id="peft.bitsandbytes-merge",
        symptom="After `merge_and_unload()`, a model in 4 or 8 bits has lost much of its fine-tuning. "
        "`unmerge_adapter()` does not give the base back.",
        cause="PEFT rounds each merged weight to the nearest value, which for a small change is the old one.",
        upstream="https://github.com/huggingface/peft/blob/main/src/peft/tuners/lora/bnb.py",
        fixes={
            "bitsandbytes.nn.modules": "requantizing:round_without_bias",
            **dict.fromkeys(("peft.tuners.*.bnb", "peft.tuners.*.layer"), "requantizing:watch_merges"),
        },
        probe=".probes.bitsandbytes:merge",
    ),
)
