"""The gated delta rule: the linear attention of Qwen3.5 and Qwen3-Next. reference.py has its formulas."""
