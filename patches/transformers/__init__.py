from compat_patches.record import Patch


def _families(fix: str, *names: str) -> dict[str, str]:
    return {f"transformers.models.{name}.modeling_{name.rpartition('.')[2]}": fix for name in names}


_GENERATION_SOURCE = "https://github.com/huggingface/transformers/blob/main/src/transformers/generation/utils.py"
# These stop the load of a GPTQ checkpoint and the quantizing of a dense model alike.
_WITHOUT_A_BACK_END = (
    "name 'QuantizeConfig' is not defined",
    "Loading a GPTQ quantized model requires",
    "GPU is required to quantize or run quantize model",
    "AttributeError: *EXLLAMA_V1",
)
_OF_QUANTIZING = (
    *_WITHOUT_A_BACK_END,
    "No GPU found. A GPU is needed to quantize model",
    "No cuda gpu or cpu support using Intel/IPEX found",
    "Cannot access accelerator device when none is available",
    "is required in order to perform gptq quant",
)

PATCHES = (
    Patch(
        id="transformers.rotary-device",
        symptom="RuntimeError: Expected all tensors to be on the same device, but found at least two devices",
        cause="Quantizers move the layers to a GPU one by one, and leave the rotary embedding or its output behind.",
        upstream="https://github.com/huggingface/transformers/pull/33742",
        fixes={
            "transformers.dynamic_module_utils": "remote_code:announce_loads",
            "transformers.models.*.modeling_*": "rotary_device:install",
            "transformers_modules.*": "rotary_device:install",
            "awq.quantize.quantizer": "rotary_device:follow_awq_layers",
        },
        probe=".probes.transformers:rotary_device",
        errors=("Expected all tensors to be on the same device",),
        clues=("rotary", "inv_freq"),
    ),
    Patch(
        id="transformers.skip-idle-experts",
        symptom="RuntimeError: CUDA error: invalid configuration argument",
        cause="MoE blocks call every expert, also those that got no tokens, which at one token is most of them.",
        upstream="https://github.com/huggingface/transformers/issues/30515",
        fixes={
            **_families("moe.skip_idle:skip_in_top_k_block", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "flex_olmo"),
            **_families(
                "moe.skip_idle:skip_in_named_experts",
                "nllb_moe",
                "switch_transformers",
                "gptsan_japanese",
                "deprecated.gptsan_japanese",
            ),
        },
        probe=".probes.transformers:skip_idle_experts",
        errors=("CUDA error: invalid configuration argument",),
        clues=("expert",),
    ),
    Patch(
        id="transformers.quantize-gptq",
        symptom="NameError: name 'QuantizeConfig' is not defined, when `GPTQConfig` is to quantize a dense model",
        cause="transformers and optimum now quantize only with gptqmodel, and before that only on a GPU. With the "
        "patch, a solver of our own does it, which needs only torch.",
        upstream="https://github.com/huggingface/optimum/blob/main/optimum/gptq/quantizer.py",
        fixes={"transformers.quantizers.auto": "quantizing.choice:install"},
        probe=".probes.gptq_config:quantize_gptq",
        errors=_OF_QUANTIZING,
        clues=("quantizer_gptq", "optimum/gptq", "QuantizeConfig", "EXLLAMA_V1", "GPTQ quantized", "quantize model"),
        caveats=tuple((error, "It is for quantizing a dense model.") for error in _OF_QUANTIZING),
    ),
    Patch(
        id="transformers.load-quantized",
        symptom="ImportError: Loading an AWQ quantized model requires gptqmodel",
        cause="transformers 5 and optimum dropped AutoAWQ and auto-gptq, and an MoE model's packed experts match none "
        "of its fused parameters, which stay random. transformers 4 misses auto-gptq's file name and the tied "
        "embedding that AutoAWQ saves, and takes a dense router to be packed. It dequantizes compressed-tensors, "
        "and FP8 and MXFP4 unless the GPU and the Hub's kernels suit them, and does not know ModelOpt. "
        "transformers 5 leaves HQQ's weights random, and a save that fails loses the folder's model.",
        upstream="https://github.com/huggingface/transformers/tree/main/src/transformers/quantizers",
        fixes={
            "transformers.modeling_utils": "loading.hooks:install",
            "transformers.configuration_utils": "config_files:install",
            "transformers.models.auto.modeling_auto": "config_files:guard_auto_classes",
            "transformers.conversion_mapping": "moe.unfuse:keep_separate",
        },
        probe=".probes.loading:load_quantized",
        errors=(
            *_WITHOUT_A_BACK_END,
            "Loading an AWQ quantized model requires",
            "Loading an AutoRound quantized model requires",
            "quantized models requires*compressed-tensors",
            "FP8 quantized models is only supported on GPUs with compute capability",
            "A GPU or XPU is needed for FP8 quantization",
            "Using fbgemm fp8 quantization requires",
            "GPU is required to run AWQ quantized model",
            "Please install IPEX package",
            "cannot reshape tensor of 0 elements into shape [-1, 1, 0]",
            "Error no file named *model.safetensors",
            "Cannot copy out of meta tensor",
        ),
        clues=("from_pretrained", "qlinear", "quantizer"),
        places=(
            "quantizers/quantizer_awq.py",
            "quantizers/quantizer_gptq.py*import",
            "quantizers/quantizer_gptq.py*convert_model",
            "quantizers/quantizer_gptq.py*post_init_model",
        ),
        caveats=(
            ("Error no file named *model.safetensors", "It cures this only if the folder has a `gptq_model-*` file."),
            ("Cannot copy out of meta tensor", "It cures this only for an AWQ checkpoint with tied embeddings."),
        ),
    ),
    Patch(
        id="transformers.dequantize",
        symptom="NotImplementedError: awq has no implementation of `dequantize`, please raise an issue on GitHub.",
        cause="transformers cannot make an AWQ or GPTQ model dense, and leaves packed weights out of `num_parameters`.",
        upstream="https://github.com/huggingface/transformers/blob/main/src/transformers/quantizers/base.py",
        fixes={"transformers.modeling_utils": "training.model:install"},
        probe=".probes.training:dequantize",
        errors=("has no implementation of `dequantize`",),
    ),
    Patch(
        id="transformers.distributed-quantized",
        symptom="DDP sends every packed weight at every step, and FSDP leaves a whole copy in each process.",
        cause="Packed weights are buffers, which DDP broadcasts and FSDP does not shard. Both wait for the gradients "
        "of experts that got no tokens.",
        upstream="https://github.com/pytorch/pytorch/blob/main/torch/nn/parallel/distributed.py",
        fixes={
            "transformers.modeling_utils": "training.hooks:install",
            "torch.distributed.fsdp._fully_shard._fully_shard": "training.fsdp:shard_packed_weights",
            "torch.distributed.fsdp._fully_shard._fsdp_param": "training.fsdp:keep_packed_types",
        },
        probe=".probes.training:distributed_quantized",
    ),
    Patch(
        id="transformers.newer-config",
        symptom="A quantized model that a newer transformers saved is silently wrong, or does not load.",
        cause="transformers 4 does not know `rope_parameters`, and takes its default for `rope_theta`. Up to 5.0 it "
        "misses Qwen3-MoE's `num_local_experts`, and later releases still fail on a null `quantization_config`.",
        upstream="https://github.com/huggingface/transformers/blob/main/src/transformers/modeling_rope_utils.py",
        fixes={"transformers.configuration_utils": "newer_config:install"},
        probe=".probes.loading:newer_config",
    ),
    Patch(
        id="transformers.grouped-experts",
        symptom="A quantized MoE model generates a few tokens a second.",
        cause="A Python loop launches several kernels for each expert, and waits for the GPU to learn the routing.",
        upstream="https://github.com/huggingface/transformers/blob/v4.46.3/src/transformers/models/mixtral/modeling_mixtral.py",
        fixes={
            "transformers.models.*.modeling_*": "moe.grouped:patch_model_family",
            "transformers.modeling_utils": "moe.grouped:enable_for_our_experts",
        },
        probe=".probes.loading:grouped_experts",
    ),
    Patch(
        id="transformers.fast-generate",
        symptom="`generate` makes about 30 tokens a second, whatever the GPU, which is idle most of the time.",
        cause="Python launches a thousand small kernels for each token, and attention is planned anew for each length.",
        upstream=_GENERATION_SOURCE,
        fixes={
            "transformers.generation.utils": "generation.hooks:install",
            "transformers.modeling_utils": "generation.hooks:join_plain_calls",
            "transformers.generation.continuous_batching.continuous_api": "generation.scheduler_hooks:install",
        },
        probe=".probes.generation:fast_generate",
    ),
    Patch(
        id="transformers.fused-decoding",
        symptom="Even as a CUDA graph, half of a decoding step goes to small kernels.",
        cause="Each norm, residual sum, rotation and activation is several launches, and so are q, k and v.",
        upstream="https://github.com/huggingface/transformers/blob/main/src/transformers/models/llama/modeling_llama.py",
        fixes={"transformers.generation.utils": "generation.hooks:enable_fusion"},
        probe=".probes.generation:fused_decoding",
    ),
)
