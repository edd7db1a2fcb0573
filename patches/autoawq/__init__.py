from compat_patches.record import Patch

from .._shared.quantizing import CHANGES_OUTPUT

_SOURCE = "https://github.com/casper-hansen/AutoAWQ/blob/v0.2.9/awq"
_MODEL, _QUANTIZER = "awq.models.base", "awq.quantize.quantizer"
_LINEARS = ("gemm", "gemv", "gemv_fast", "exllama", "exllamav2", "marlin", "gemm_ipex")
_BAD_INPUT = ("expected a non-empty list of Tensors", "must be a multiple of group_size")

PATCHES = (
    Patch(
        id="autoawq.moved-names",
        symptom="ImportError: cannot import name 'PytorchGELUTanh' from 'transformers.activations'",
        cause="AutoAWQ imports names that transformers has since removed, and families that an older one lacks.",
        upstream=f"{_SOURCE}/quantize/scale.py",
        fixes=dict.fromkeys(("awq.quantize.scale", _QUANTIZER, "awq.models.*"), "moved_names:guard_quantizer"),
        during_import="._shared.moved_names:lend",
        probe=".probes.awq_scripts:moved_names",
        errors=(
            "cannot import name 'PytorchGELUTanh'",
            "cannot import name 'shard_checkpoint'",
            "cannot import name 'BaseImageProcessor' from 'transformers'",
            "No module named 'transformers.models.",
        ),
    ),
    Patch(
        id="autoawq.cpu",
        symptom="Without a GPU, loading asks for IPEX, and quantizing finishes with a model that writes nonsense.",
        cause="The loader insists on IPEX, and the scale search multiplies its own backup." + CHANGES_OUTPUT,
        upstream=f"{_SOURCE}/quantize/quantizer.py",
        fixes={
            _QUANTIZER: "cpu:back_up_by_copy",
            _MODEL: "cpu:load_without_ipex",
            "awq.modules.linear.gemm": "cpu:multiply_without_a_gpu",
        },
        probe=".probes.awq_scripts:cpu",
        errors=("Please install intel_extension_for_pytorch", "AutoAWQ corrupts the weights unless"),
    ),
    Patch(
        id="autoawq.checks",
        symptom="Bad settings end in a bare AssertionError, or a damaged model is saved or loaded as if it were good.",
        cause="Nothing checks the calibration data, the layers' sizes, the result, its folder, or what is loaded.",
        upstream=f"{_SOURCE}/models/base.py",
        fixes={
            _QUANTIZER: "checks:before_quantizing",
            "awq.utils.calib_data": "checks:of_calibration_data",
            _MODEL: "checks:before_saving_and_loading",
        },
        probe=".probes.awq_scripts:checks",
        errors=_BAD_INPUT,
        caveats=tuple((error, "It only says what is wrong with the settings or the data.") for error in _BAD_INPUT),
    ),
    Patch(
        id="autoawq.calibration",
        symptom="AttributeError: 'Catcher' object has no attribute 'attention_type'",
        cause="The first layer's arguments are replayed with one growing KV cache and a mask for all samples, and the "
        "class that records them hides the layer's attributes." + CHANGES_OUTPUT,
        upstream=f"{_SOURCE}/quantize/quantizer.py",
        fixes={_QUANTIZER: "calibration:install"},
        probe=".probes.awq_scripts:calibration",
        errors=(
            "'Catcher' object has no attribute",
            "Sizes of tensors must match except in dimension 2",
            "The size of tensor a (*) must match the size of tensor b",
            "object has no attribute 'rotary_emb'",
        ),
        clues=("quantizer.py",),
    ),
    Patch(
        id="autoawq.experts",
        symptom="AttributeError: 'MixtralDecoderLayer' object has no attribute 'block_sparse_moe'",
        cause="transformers 5 fuses the experts and has routers that cannot be packed, and an expert that gets no "
        "calibration tokens has no statistics." + CHANGES_OUTPUT,
        upstream=f"{_SOURCE}/models/mixtral.py",
        fixes={_MODEL: "experts:separate", _QUANTIZER: "experts:feed_idle"},
        probe=".probes.awq_scripts:experts",
        errors=(
            "object has no attribute 'block_sparse_moe'",
            "'*Experts' object is not iterable",
            "Cannot copy out of meta tensor",
            "KeyError: '*.experts.",
            "range() arg 3 must not be zero",
            "has a zero dimension. This can happen if no data was passed through",
            "assert org_w_shape[0] % oc_batch_size == 0",
        ),
        caveats=(("Cannot copy out of meta tensor", "It cures this only for an MoE model on transformers 5."),),
    ),
    Patch(
        id="autoawq.router-scaling",
        symptom="A quantized MoE model sends tokens to other experts than the original does.",
        cause="The norm before an MoE block is divided by the scales, and only the experts make up for it."
        + CHANGES_OUTPUT,
        upstream=f"{_SOURCE}/models/mixtral.py",
        fixes={_QUANTIZER: "router_scaling:install"},
        probe=".probes.awq_scripts:router_scaling",
    ),
    Patch(
        id="autoawq.saving",
        symptom="A saved model is silently wrong on transformers 4, or has lost its tied embedding.",
        cause="transformers 5 writes settings under names that 4 ignores, and the config may not describe the weights.",
        upstream=f"{_SOURCE}/models/base.py",
        fixes={_MODEL: "saving:install"},
        probe=".probes.awq_scripts:saving",
    ),
    Patch(
        id="autoawq.fusing",
        symptom="With `fuse_layers=True`, the default, a model with rope_scaling or a padded batch is silently wrong.",
        cause="The fused model has a rotary embedding of its own, takes no mask, and needs compiled extensions.",
        upstream=f"{_SOURCE}/modules/fused/attn.py",
        fixes={_MODEL: "fusing:install"},
        probe=".probes.awq_scripts:fusing",
        errors=(
            "Config' object has no attribute 'rope_theta'",
            "AWQ kernels could not be loaded",
            "name 'flash_attn_func' is not defined",
        ),
    ),
    Patch(
        id="autoawq.vision-models",
        symptom="AttributeError: 'Qwen2VLModel' object has no attribute 'layers'",
        cause="transformers 4.52 moved the decoder of LLaVA and Qwen-VL, and 5.0 dropped the Auto class for them.",
        upstream=f"{_SOURCE}/models/qwen2vl.py",
        fixes={
            _MODEL: "vision_models:in_loaders",
            _QUANTIZER: "vision_models:in_quantizer",
            "awq.models.*": "vision_models:in_family",
        },
        probe=".probes.awq_scripts:vision_models",
        errors=(
            "has no attribute AutoModelForVision2Seq",
            "has no attribute 'AutoModelForVision2Seq'",
            "VLModel' object has no attribute 'layers'",
            "Model' object has no attribute 'model'",
            "'Llava*ForConditionalGeneration' object has no attribute 'language_model'",
        ),
        clues=("awq/models/llava", "awq/models/qwen2", "Vision2Seq"),
    ),
    Patch(
        id="autoawq.device-guard",
        symptom="ValueError: Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)",
        cause="Triton launches on the current GPU, not on the one that holds the weights.",
        upstream="https://github.com/casper-hansen/AutoAWQ/issues/662",
        fixes={"awq.modules.triton.gemm": "device_guard:guard_launchers"},
        probe=".probes.autoawq:device_guard",
        errors=("Pointer argument *cannot be accessed from Triton",),
    ),
    Patch(
        id="autoawq.native-device-guard",
        symptom="RuntimeError: CUDA error: an illegal memory access was encountered",
        cause="The GEMV and Marlin extensions launch on the current GPU, not on the one that holds the weights.",
        upstream="https://github.com/casper-hansen/AutoAWQ/issues/662",
        fixes={
            "awq.modules.linear.gemv": "device_guard:guard_linear",
            "awq.modules.linear.gemv_fast": "device_guard:guard_linear",
            "awq.modules.linear.marlin": "device_guard:guard_linear",
            "awq.modules.fused.mlp": "device_guard:guard_fused_mlp",
            "awq.modules.fused.moe": "device_guard:guard_fused_moe",
        },
        probe=".probes.autoawq:native_device_guard",
        errors=("an illegal memory access was encountered",),
        clues=("gemv", "marlin", "/fused/"),
    ),
    Patch(
        id="autoawq.empty-input",
        symptom="AssertionError at `assert N > 0 and K > 0 and M > 0`",
        cause="An expert that gets no tokens is called with zero rows, which the back ends cannot launch.",
        upstream="https://github.com/casper-hansen/AutoAWQ/pull/751",
        fixes={f"awq.modules.linear.{name}": "empty_input:install" for name in _LINEARS},
        probe=".probes.autoawq:empty_input",
        errors=("assert N > 0 and K > 0 and M > 0",),
    ),
    Patch(
        id="autoawq.strided-input",
        symptom="A layer is silently wrong for an input that is not contiguous, such as each sequence's last token.",
        cause="AutoAWQ's kernels ignore the input's strides.",
        upstream=f"{_SOURCE}/modules/triton/gemm.py",
        fixes={f"awq.modules.linear.{name}": "strided_input:install" for name in _LINEARS},
        probe=".probes.autoawq:strided_input",
    ),
    Patch(
        id="autoawq.fast-kernel",
        symptom="A 4-bit model is slower than fp16, or silently wrong for an input that is not contiguous.",
        cause="AutoAWQ's Triton kernel ignores strides, sums in fp16, and casts bf16 to fp16.",
        upstream="https://github.com/casper-hansen/AutoAWQ/blob/v0.2.9/awq/modules/triton/gemm.py",
        fixes={
            "awq.modules.linear.gemm": "fast_kernel:replace_layer",
            "awq.modules.triton.gemm": "fast_kernel:replace_launchers",
        },
        probe=".probes.autoawq:fast_kernel",
        errors=(
            "name 'TRITON_AVAILABLE' is not defined",
            "local variable 'user_has_been_warned'",
            "either triton or autoawq-kernels is needed",
            "'<' not supported between instances of 'NoneType' and 'int'",
        ),
    ),
)
