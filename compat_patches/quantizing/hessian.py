"""What the solver needs to know of a layer's inputs X: the error E in its weight costs |X E|² = tr(Eᵀ H E), H = XᵀX."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

# Few tokens show correlations that are only chance, and a solver that trusts them does worse than plain rounding.
# So the diagonal is raised by this fraction of itself, times the inputs per token.
_DOUBT = 0.3
_LEAST_DOUBT = 0.01  # far above float32's rounding error, so that the factorization cannot fail


class Factor(NamedTuple):
    """With the inputs in `order`, H = Lᵀ diag(costs) L, where L is lower triangular with ones on its diagonal."""

    order: Tensor  # the loudest first, while there are most others left to make up for their errors
    lower: Tensor
    costs: Tensor


class Hessian:
    def __init__(self, inputs: int, device: torch.device) -> None:
        self.matrix = torch.zeros(inputs, inputs, dtype=torch.float32, device=device)
        self.tokens = 0

    def add(self, x: Tensor) -> None:
        rows = x.reshape(-1, len(self.matrix)).float()
        self.matrix.addmm_(rows.T, rows)
        self.tokens += len(rows)

    def factor(self, damp_percent: float) -> Factor | None:
        """None if no token has come, as for an idle expert."""
        loudness = self.matrix.diagonal()
        if not loudness.isfinite().all():
            raise ValueError(
                "its calibration inputs hold NaN or infinity. "
                "If float16 overflows in this model, load it in bfloat16 or float32"
            )
        if not loudness.any():
            return None
        # Cholesky gives H = C Cᵀ with C lower triangular. Reversing the inputs before and after makes C upper.
        reverse = loudness.argsort(stable=True)
        damped = self.matrix[reverse[:, None], reverse].div_(loudness.mean())
        doubt = max(_LEAST_DOUBT, _DOUBT * len(loudness) / self.tokens)
        damped.diagonal().mul_(1 + doubt).add_(damp_percent)
        root = torch.linalg.cholesky(damped).flip(0, 1).T
        pivots = root.diagonal().clone()
        return Factor(reverse.flip(0), root.div_(pivots[:, None]).contiguous(), pivots.square())
