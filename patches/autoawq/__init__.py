from compat_patches.record import Patch

_LINEARS = ("gemm", "gemv", "gemv_fast", "exllama", "exllamav2", "marlin", "gemm_ipex")

PATCHES = (
    Patch(
        id="autoawq.moved-names",
        symptom="ImportError: cannot import name 'PytorchGELUTanh' from 'transformers.activations'",
        cause="transformers 4.57 renamed a class that AutoAWQ imports.",
        upstream="https://github.com/casper-hansen/AutoAWQ/blob/v0.2.9/awq/quantize/scale.py",
        fixes={"awq.quantize.scale": ".moved_names:report"},
        during_import=".moved_names:lend",
        probe=".probes.awq_scripts:moved_names",
        errors=("cannot import name 'PytorchGELUTanh'",),
    ),
    Patch(
        id="autoawq.device-guard",
        symptom="ValueError: Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)",
        cause="Triton launches on the current GPU, not on the one that holds the weights.",
        upstream="https://github.com/casper-hansen/AutoAWQ/issues/662",
        fixes={"awq.modules.triton.gemm": "device_guard:guard_launchers"},
        probe=".probes.autoawq:device_guard",
        errors=("Pointer argument (at *) cannot be accessed from Triton",),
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
        ),
    ),
)
