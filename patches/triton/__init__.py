from compat_patches.record import Patch

PATCHES = (
    Patch(
        id="triton.device-guard",
        symptom="ValueError: Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)",
        cause="Triton launches every kernel on the current GPU, whichever GPU holds its tensors.",
        upstream="https://github.com/casper-hansen/AutoAWQ/issues/662",
        fixes={"triton.runtime.jit": "device_guard:install"},
        probe=".probes.triton:device_guard",
        errors=("Pointer argument *cannot be accessed from Triton",),
    ),
)
