from compat_patches.record import Patch

_MODULES = ("*.triton_kernels", "triton_kernels")

PATCHES = (
    Patch(
        id="mixtral-offloading.device-guard",
        symptom="ValueError: Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)",
        cause="The launchers allocate their output and launch on the current GPU, not on the model's.",
        upstream="https://github.com/dvmazur/mixtral-offloading/issues/24",
        fixes=dict.fromkeys(_MODULES, "device_guard:install"),
        probe=".probes.mixtral_offloading:device_guard",
        errors=("Pointer argument *cannot be accessed from Triton",),
    ),
    Patch(
        id="mixtral-offloading.fast-kernel",
        symptom="Experts are slower than fp16, silently wrong when one group spans the output, or abort Triton 3.1.",
        cause="The kernels load a scale and a zero for every weight, mask nothing, and misread a single group.",
        upstream="https://github.com/dvmazur/mixtral-offloading/blob/master/src/triton_kernels.py",
        fixes=dict.fromkeys(_MODULES, "fast_kernel:install"),
        probe=".probes.mixtral_offloading:fast_kernel",
    ),
)
