"""Speed and memory on an NVIDIA GPU. Run each module with `python -m` from the repository root."""
