from compat_patches.record import Patch

from .._shared.quantizing import CHANGES_OUTPUT


def _back_ends(fix: str, *names: str) -> dict[str, str]:
    return {f"auto_gptq.nn_modules.qlinear.qlinear_{name}": fix for name in names}


_SOURCE = "https://github.com/AutoGPTQ/AutoGPTQ/blob/v0.7.1/auto_gptq"
_MODEL_SOURCE = f"{_SOURCE}/modeling/_base.py"
_MODEL, _SOLVER = "auto_gptq.modeling._base", "auto_gptq.quantization.gptq"
_STANDARD_LAYOUT = ("cuda_old", "cuda", "triton", "tritonv2", "exllama", "exllamav2")
_ONLY_NAMES_THE_LAYER = "If the activations are not finite, it only names the layer."

PATCHES = (
    Patch(
        id="auto-gptq.moved-names",
        symptom="ImportError: cannot import name 'no_init_weights' from 'transformers.modeling_utils'",
        cause="transformers 5 and PEFT have moved or removed four names that auto-gptq imports.",
        upstream=_MODEL_SOURCE,
        fixes=dict.fromkeys((_MODEL, "auto_gptq.utils.peft_utils"), "._shared.moved_names:report"),
        during_import="._shared.moved_names:lend",
        probe=".probes.gptq_scripts:moved_names",
        errors=(
            "cannot import name 'no_init_weights'",
            "cannot import name 'create_commit'",
            "cannot import name 'create_repo' from 'transformers",
            "cannot import name 'PEFT_TYPE_TO_MODEL_MAPPING'",
        ),
    ),
    Patch(
        id="auto-gptq.hub-options",
        symptom="TypeError: LlamaForCausalLM.__init__() got an unexpected keyword argument 'resume_download'",
        cause="transformers 5 has retired two download options, and hands what it does not know to the model.",
        upstream=_MODEL_SOURCE,
        fixes={_MODEL: "hub_options:install"},
        probe=".probes.gptq_scripts:hub_options",
        errors=("unexpected keyword argument 'resume_download'", "unexpected keyword argument 'use_auth_token'"),
    ),
    Patch(
        id="auto-gptq.torch-init",
        symptom="Layers that are built after a model was loaded hold uninitialised memory.",
        cause="The loaders replace three functions of torch.nn.init with ones that do nothing, for the whole process.",
        upstream=_MODEL_SOURCE,
        fixes={_MODEL: "torch_init:install"},
        probe=".probes.gptq_scripts:torch_init",
    ),
    Patch(
        id="auto-gptq.cpu",
        symptom="OSError: Load pretrained model to do quantization requires CUDA available.",
        cause="Quantizing names cuda:0 and waits for it, and generating casts to bfloat16 on the CPU.",
        upstream=_MODEL_SOURCE,
        fixes={_MODEL: "cpu:in_model", _SOLVER: "cpu:in_solver"},
        probe=".probes.gptq_scripts:cpu",
        errors=("to do quantization requires CUDA available", "Unexpected floating ScalarType in at::autocast"),
    ),
    Patch(
        id="auto-gptq.checks",
        symptom="Bad settings fail after the long work, or a damaged model is saved or loaded as if it were good.",
        cause="Nothing checks the calibration data, the layers' sizes, the result, its folder, or what is loaded.",
        upstream=_MODEL_SOURCE,
        fixes={_MODEL: "checks:install"},
        probe=".probes.gptq_scripts:checks",
    ),
    Patch(
        id="auto-gptq.calibration",
        symptom="AttributeError: 'LayerHijacker' object has no attribute 'attention_type'",
        cause="Decoder layers now have attributes that the model reads and return a bare tensor, and an expert that "
        "gets no calibration tokens is zeroed." + CHANGES_OUTPUT,
        upstream=_MODEL_SOURCE,
        fixes={_MODEL: "calibration:in_model", _SOLVER: "calibration:in_solver"},
        probe=".probes.gptq_scripts:calibration",
        errors=(
            "'LayerHijacker' object has no attribute",
            "The size of tensor a (*) must match the size of tensor b (*) at non-singleton dimension 3",
            "float division by zero",
        ),
        clues=("in quantize", ".quantize("),
    ),
    Patch(
        id="auto-gptq.damping",
        symptom="LinAlgError: linalg.cholesky: The factorization could not be completed",
        cause="A layer's Hessian is near singular, or its inputs are not finite. The solver gives up at once, and does "
        "not say where.",
        upstream=f"{_SOURCE}/quantization/gptq.py",
        fixes={_MODEL: "damping:in_model", _SOLVER: "damping:in_solver"},
        probe=".probes.gptq_scripts:damping",
        errors=("cholesky: The factorization could not be completed",),
        caveats=(("cholesky: The factorization could not be completed", _ONLY_NAMES_THE_LAYER),),
    ),
    Patch(
        id="auto-gptq.zero-points",
        symptom="A model that was quantized with `sym=False` is silently wrong, most of all at 2 or 3 bits.",
        cause="A zero point of 0 is packed as -1, which overwrites the others in its word." + CHANGES_OUTPUT,
        upstream=f"{_SOURCE}/nn_modules/qlinear/qlinear_cuda_old.py",
        fixes=_back_ends("zero_points:install", "cuda_old", "cuda", "triton", "tritonv2", "exllama"),
        probe=".probes.gptq_scripts:zero_points",
    ),
    Patch(
        id="auto-gptq.new-models",
        symptom="TypeError: qwen3 isn't supported yet.",
        cause="Qwen3 and the Qwen MoEs are not registered, and the fused experts of transformers 5 are passed over."
        + CHANGES_OUTPUT,
        upstream=f"{_SOURCE}/modeling/auto.py",
        fixes={_MODEL: "new_models:separate_experts", "auto_gptq.modeling.auto": "new_models:register"},
        probe=".probes.gptq_scripts:new_models",
        errors=("qwen3 isn't supported yet", "qwen2_moe isn't supported yet", "qwen3_moe isn't supported yet"),
    ),
    Patch(
        id="auto-gptq.offload",
        symptom="StopIteration in accelerate's hooks, when `max_memory` leaves part of the model on the CPU.",
        cause="The rotary embedding is offloaded with a hook that expects parameters, and it has none.",
        upstream=f"{_SOURCE}/modeling/_utils.py",
        fixes={_MODEL: "offload:in_quantize", "auto_gptq.modeling._utils": "offload:in_dispatch"},
        probe=".probes.gptq_scripts:offload",
        errors=("StopIteration",),
        clues=("hooks.py",),
        places=("accelerate/hooks.py*in pre_forward*next(module.parameters())",),
    ),
    Patch(
        id="auto-gptq.saving",
        symptom="A saved model is silently wrong on transformers 4, or its routers are taken to be quantized.",
        cause="transformers 5 writes settings under names that 4 ignores, and the config lists no packed layers.",
        upstream=_MODEL_SOURCE,
        fixes={_MODEL: "saving:install"},
        probe=".probes.gptq_scripts:saving",
    ),
    Patch(
        id="auto-gptq.fusing",
        symptom="AttributeError: 'LlamaAttention' object has no attribute 'hidden_size'",
        cause="The fused attention was written for the attention of transformers 4.37.",
        upstream=f"{_SOURCE}/nn_modules/fused_llama_attn.py",
        fixes={_MODEL: "fusing:install"},
        probe=".probes.gptq_scripts:fusing",
        errors=(
            "Attention' object has no attribute 'hidden_size'",
            "not enough values to unpack (expected 3, got 2)",
            "RotaryEmbedding.forward() got an unexpected keyword argument 'seq_len'",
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
        errors=("an illegal memory access was encountered",),
        clues=("qlinear_exllama", "qlinear_marlin", "qlinear_tritonv2"),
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
            **_back_ends("v2_checkpoints:run_marked_layers", *_STANDARD_LAYOUT),
        },
        probe=".probes.auto_gptq:v2_checkpoints",
    ),
    Patch(
        id="auto-gptq.fast-kernel",
        symptom="`CUDA extension not installed.`, and a 4-bit model is many times slower than fp16.",
        cause="The compiled extensions load on one torch release only; the fallback dequantizes on every call.",
        upstream="https://github.com/AutoGPTQ/AutoGPTQ/blob/v0.7.1/auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py",
        fixes={
            **_back_ends("fast_kernel:replace_layer", *_STANDARD_LAYOUT),
            "auto_gptq.modeling._utils": "fast_kernel:set_up_without_extension",
        },
        probe=".probes.auto_gptq:fast_kernel",
        errors=("Trying to use the exllama*backend, but could not import the C++/CUDA dependencies",),
        warnings=("CUDA extension not installed",),
    ),
)
