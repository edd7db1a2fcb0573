"""The releases that each patch applies to, pinned stacks, what the probes showed on them, and their runner."""
