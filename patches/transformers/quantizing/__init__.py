"""`from_pretrained(dense, quantization_config=GPTQConfig(...))` with auto-gptq's solver. Start at choice.py."""
