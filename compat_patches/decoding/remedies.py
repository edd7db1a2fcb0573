"""What a user can do about a step that runs eagerly. Only the reasons that a script can remove are here."""

from __future__ import annotations

_WHILE_DECODING = "while the model decodes, if you can."
# Words of the reason, and the remedy.
_REMEDIES = {
    "is an active dropout": "Call `model.eval()` first, or set the dropout to 0. In TRL, pass `disable_dropout=True`.",
    "draws random numbers": "Call `model.eval()` first.",
    "has a hook or a `forward` of its own": f"Remove the hook, or keep all weights on the GPU, {_WHILE_DECODING}",
    "every module has a hook": f"Remove the global hook {_WHILE_DECODING}",
    "is watching torch's operations": f"Leave that mode {_WHILE_DECODING}",
    "whose code a graph would not run again": f"Put the library's own code back {_WHILE_DECODING}",
    "output_hidden_states is set": "Get the hidden states from one forward pass over the finished text.",
    "output_attentions is set": "Get the attention weights from one forward pass over the finished text.",
    "output_router_logits is set": "Pass `output_router_logits=False`.",
    "without a KV cache": "Pass `use_cache=True`.",
    "its cache is": "Leave out `cache_implementation`, or pass a `DynamicCache`.",
    "upstream's kernel": "Set COMPAT_PATCHES_KERNELS=triton.",
    "selects the allocator": "Take `backend:cudaMallocAsync` out of PYTORCH_CUDA_ALLOC_CONF.",
}


def remedy_for(reason: str) -> str | None:
    return next((remedy for words, remedy in _REMEDIES.items() if words in reason), None)
