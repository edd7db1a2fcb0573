from compat_patches.record import Patch


def _back_ends(fix: str, *names: str) -> dict[str, str]:
    return {f"auto_gptq.nn_modules.qlinear.qlinear_{name}": fix for name in names}


_STANDARD_LAYOUT = ("cuda_old", "cuda", "triton", "tritonv2", "exllama", "exllamav2")

PATCHES = (
    Patch(
        id="auto-gptq.moved-names",
        symptom="ImportError: cannot import name 'no_init_weights' from 'transformers.modeling_utils'",
        cause="transformers 5 and PEFT have moved or removed four names that auto-gptq imports.",
        upstream="https://github.com/AutoGPTQ/AutoGPTQ/blob/v0.7.1/auto_gptq/modeling/_base.py",
        fixes=dict.fromkeys(("auto_gptq.modeling._base", "auto_gptq.utils.peft_utils"), ".moved_names:report"),
        during_import=".moved_names:lend",
        probe=".probes.gptq_scripts:moved_names",
        errors=(
            "cannot import name 'no_init_weights'",
            "cannot import name 'create_commit'",
            "cannot import name 'create_repo' from 'transformers",
            "cannot import name 'PEFT_TYPE_TO_MODEL_MAPPING'",
        ),
    ),
    Patch(
        id="auto-gptq.device-guard",
        symptom="RuntimeError: CUDA error: an illegal memory access was encountered",
        cause="Marlin and tritonv2 launch on the current GPU, and exllama's set-up changes the current GPU for good.",
        upstream="https://github.com/AutoGPTQ/AutoGPTQ/tree/v0.7.1/autogptq_extension",
        fixes={
            **_back_ends("device_guard:guard_post_init", "exllama", "exllamav2"),
            **_back_ends("device_guard:guard_forward", "marlin", "tritonv2"),
        },
        probe=".probes.auto_gptq:device_guard",
    ),
    Patch(
        id="auto-gptq.empty-input",
        symptom="RuntimeError: CUDA error: invalid configuration argument",
        cause="An expert that gets no tokens is called with zero rows, which the back ends cannot launch.",
        upstream="https://github.com/huggingface/transformers/issues/30515",
        fixes=_back_ends("empty_input:install", *_STANDARD_LAYOUT, "marlin", "qigen"),
        probe=".probes.auto_gptq:empty_input",
        errors=("CUDA error: invalid configuration argument",),
    ),
    Patch(
        id="auto-gptq.v2-checkpoints",
        symptom="A checkpoint with `checkpoint_format: gptq_v2` loads without an error and writes nonsense.",
        cause="The setting is dropped, and every back end adds 1 to zero points that are stored as they are.",
        upstream="https://github.com/AutoGPTQ/AutoGPTQ/blob/v0.7.1/auto_gptq/modeling/_base.py",
        fixes={
            "auto_gptq.modeling._base": "v2_checkpoints:mark_in_from_quantized",
            "transformers.utils.quantization_config": "v2_config:keep_format",
            "transformers.quantizers.quantizer_gptq": "v2_config:mark_in_from_pretrained",
            **_back_ends("v2_checkpoints:serve_marked_layers", *_STANDARD_LAYOUT),
        },
        probe=".probes.auto_gptq:v2_checkpoints",
    ),
    Patch(
        id="auto-gptq.fast-kernel",
        symptom="`CUDA extension not installed.`, and a 4-bit model is many times slower than fp16.",
        cause="The compiled extensions load on one torch release only; the fallback expands every weight on each call.",
        upstream="https://github.com/AutoGPTQ/AutoGPTQ/blob/v0.7.1/auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py",
        fixes={
            **_back_ends("fast_kernel:replace_layer", *_STANDARD_LAYOUT),
            "auto_gptq.modeling._utils": "fast_kernel:set_up_without_extension",
        },
        probe=".probes.auto_gptq:fast_kernel",
        errors=("CUDA extension not installed",),
    ),
)
