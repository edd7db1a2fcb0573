"""Every setting that the writers of AWQ, GPTQ and auto-round checkpoints are known to save, and what we do about it.

They share one list, since the tools write each other's formats and carry each other's settings along.
"""

from typing import Any


def names(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


READ = names(
    "quant_method bits group_size sym desc_act version format checkpoint_format is_marlin_format packing_format",
    "backend pack_dtype dynamic extra_config meta provider model_file_base_name modules_to_not_convert",
    "modules_in_block_to_quantize export",
)

OF_NO_EFFECT = names(
    # The tensors show these: which layers are packed, and what their zero points and scales are.
    "method zero_point lm_head block_name_to_quantize to_quant_block_names quant_block_list regex_config scale_dtype",
    "supported_types quant_lm_head",
    # How the codes were chosen, by auto-gptq, optimum and GPTQModel.
    "dataset tokenizer batch_size model_seqlen pad_token_id damp_percent damp_auto_increment true_sequential",
    "static_groups act_group_aware hyb_act mse v2 v2_alpha v2_memory_device gptaq gptaq_alpha gptaq_memory_device foem",
    "hessian fallback failsafe moe mock_quantization cache_block_outputs module_name_preceding_first_block pack_impl",
    "parallel_packing device offload_to_disk offload_to_disk_path model_name_or_path",
    # The same, by auto-round.
    "iters lr minmax_lr amp nsamples n_samples seqlen train_bs gradient_accumulate_steps low_gpu_mem_usage",
    "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input enable_alg_ext model_free",
    # Which of upstream's kernels to run.
    "use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len",
    "modules_to_fuse",
    # These only qualify a setting of the next table.
    "act_data_type act_dynamic act_group_size act_sym static_kv_granularity static_attention_granularity",
    "super_group_size",
)

ROTATIONS = names("rotation rotation_config rotation_configs spinquant_config")

# A setting -> the values under which it changes nothing, besides null, and what any other value asks for.
CHANGE_THE_ARITHMETIC: dict[str, tuple[tuple[Any, ...], str]] = {
    **dict.fromkeys(sorted(ROTATIONS), ((), "a rotation of the activations")),
    "pack_method": (("reorder",), "codes in another order than AWQ's"),  # Quark's
    "adapter": ((), "an adapter that corrects the weights"),
    "activation": ((), "quantized activations"),
    "act_bits": ((16, 32), "quantized activations"),
    "static_kv_dtype": ((), "a quantized KV cache"),
    "static_attention_dtype": ((), "quantized attention"),
    "super_bits": ((), "quantized scales"),
    "data_type": (("int", "int_sym", "int_asym"), "weights that are not integers"),
}

KNOWN = READ | OF_NO_EFFECT | CHANGE_THE_ARITHMETIC.keys()
