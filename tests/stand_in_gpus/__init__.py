"""Runs the tests decorated with `on_stand_in_gpus` on the probes' two stand-in devices.

Here each launch is also recorded, and Triton's interpreter computes its values.
Like Triton itself, this needs Linux, gcc and Python.h.
"""

from .driver import launches
from .worker import on_stand_in_gpus

__all__ = ["launches", "on_stand_in_gpus"]
