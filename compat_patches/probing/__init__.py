"""Runs a patch's probe, a tiny reproduction of its fault, in fresh processes. Start at check.py."""
