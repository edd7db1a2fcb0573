"""What the patches for AutoAWQ's and auto-gptq's quantizers share."""

CHANGES_OUTPUT = " The fix changes what quantization produces."
