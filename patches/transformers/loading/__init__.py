"""`from_pretrained` for AWQ and GPTQ checkpoints. Start at routes.py."""
