from compat_patches.record import Patch

_LAYERS = "bitsandbytes.nn.modules"
_LAYERS_SOURCE = "https://github.com/bitsandbytes-foundation/bitsandbytes/blob/main/bitsandbytes/nn/modules.py"
_TRANSFORMERS = "https://github.com/huggingface/transformers/blob/main/src/transformers"
_QUANTIZERS = ("transformers.quantizers.quantizer_bnb_4bit", "transformers.quantizers.quantizer_bnb_8bit")
_LOADER, _MODEL = "transformers.core_model_loading", "transformers.modeling_utils"
_MISMATCH = "You set `ignore_mismatched_sizes` to `False`"
_FOR_SEPARATE_EXPERTS = {
    "transformers.conversion_mapping": ".transformers.moe.unfuse:keep_separate",
    _MODEL: "separate:stack_when_dequantized",
}

PATCHES = (
    Patch(
        id="bitsandbytes.experts",
        symptom="An MoE model that is loaded in 4 or 8 bits takes almost as much memory as the dense one.",
        cause="transformers 5 stacks a block's experts into two parameters, and quantizes only linear layers.",
        upstream="https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1849",
        fixes={
            **dict.fromkeys(_QUANTIZERS, "experts:separate_before_quantizing"),
            _LOADER: "experts:split_stacks",
            **_FOR_SEPARATE_EXPERTS,
        },
        probe=".probes.bitsandbytes:experts",
    ),
    Patch(
        id="bitsandbytes.moe-checkpoints",
        symptom="A quantized MoE checkpoint that transformers 4 saved fails to load, with a size mismatch.",
        cause="transformers 5 stacks the experts' codes as if they were weights, and has no place for a packed router.",
        upstream=f"{_TRANSFORMERS}/integrations/bitsandbytes.py",
        fixes={
            **dict.fromkeys(_QUANTIZERS, "checkpoints:follow_the_checkpoint"),
            _LOADER: "checkpoints:expand_routers",
            **_FOR_SEPARATE_EXPERTS,
        },
        probe=".probes.bitsandbytes:moe_checkpoints",
        errors=(_MISMATCH,),
        clues=("bitsandbytes", "bnb", "absmax"),
        caveats=((_MISMATCH, "That holds if the report's mismatches are in experts or routers."),),
    ),
    Patch(
        id="bitsandbytes.read-weights",
        symptom="Some families, such as LongCat, write nonsense in 8 bits, or stop at a mismatch of shapes in 4.",
        cause="Their code reads a layer's `weight` itself and gets the codes, or casts an input to the codes' dtype.",
        upstream=f"{_TRANSFORMERS}/models/longcat_flash/modeling_longcat_flash.py",
        fixes=dict.fromkeys(_QUANTIZERS, "read_weights:install"),
        probe=".probes.bitsandbytes:read_weights",
    ),
    Patch(
        id="bitsandbytes.saving",
        symptom="A model that was loaded from a quantized checkpoint cannot be saved: NotImplementedError.",
        cause="transformers 5 reverses every step of the load, and the one that reads bitsandbytes' tensors has no "
        "reverse.",
        upstream=f"{_TRANSFORMERS}/integrations/bitsandbytes.py",
        fixes={_LOADER: "saving:install"},
        probe=".probes.bitsandbytes:saving",
        errors=("NotImplementedError",),
        clues=("reverse_op",),
    ),
    Patch(
        id="bitsandbytes.keywords",
        symptom="TypeError: LlamaForCausalLM.__init__() got an unexpected keyword argument 'load_in_4bit'",
        cause="transformers 5 removed the keywords with which `from_pretrained` made a `BitsAndBytesConfig`.",
        upstream=f"{_TRANSFORMERS}/modeling_utils.py",
        fixes={_MODEL: "keywords:install"},
        probe=".probes.bitsandbytes:keywords",
        errors=("unexpected keyword argument 'load_in_4bit'", "unexpected keyword argument 'load_in_8bit'"),
    ),
    Patch(
        id="bitsandbytes.fast-kernel",
        symptom="A model in NF4 or FP4 generates more slowly than the dense one.",
        cause="Each layer spends longer in Python than on the GPU, and transformers never captures such a model.",
        upstream=_LAYERS_SOURCE,
        fixes={_LAYERS: "fast_kernel:replace_four_bits"},
        probe=".probes.bitsandbytes:fast_kernel",
    ),
    Patch(
        id="bitsandbytes.weight-only-int8",
        symptom="A model that is loaded in 8 bits generates several times more slowly than the dense one.",
        cause="LLM.int8() rounds each layer's input, and waits for the GPU to find its outliers. With the patch the "
        "input is not rounded, so the output changes slightly, towards the dense model's.",
        upstream=_LAYERS_SOURCE,
        fixes={_LAYERS: "fast_kernel:replace_eight_bits"},
        probe=".probes.bitsandbytes:weight_only_int8",
    ),
)
