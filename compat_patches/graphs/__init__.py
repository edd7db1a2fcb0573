"""Captures a model's GPU work as CUDA graphs, replays it, and notices when a replay would no longer be the model."""
