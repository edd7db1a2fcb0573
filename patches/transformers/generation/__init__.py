"""Replays the decoding steps of `generate` as CUDA graphs. Start at hooks.py, then call.py and step.py."""
