"""The patches for MoE blocks."""
