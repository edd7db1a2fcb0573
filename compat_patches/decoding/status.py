"""What the user chooses about a model's decoding, and what became of it. This file imports no kernel."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ..engine.messages import log, warn_once
from ..graphs.reason import Reason

_STEPS_BEFORE_A_WARNING = 64  # about two seconds


@dataclass(frozen=True)
class Options:
    fuse: bool = False  # whether known modules run on our fused kernels, or keep their own code inside the graph


@dataclass
class Status:
    """Of the model's last step."""

    subject: str = "generate"
    is_replayed: bool = False
    is_direct: bool = False  # if so, it was too long for a graph, and ran on the fused kernels without one
    reason: str = ""  # why it ran eagerly
    fused: dict[str, int] = field(default_factory=dict)  # how many modules of each kind the last capture fused
    _slow_steps: Counter[str] = field(default_factory=Counter)  # by their remedy

    def note(self, reason: Reason | None, decoding_steps: int = 0, is_direct: bool = False) -> None:
        """None for a step that was replayed. Eager `decoding_steps` add up to a warning, if there is a remedy."""
        text, remedy = reason or ("", "")
        if (self.is_replayed, self.is_direct, self.reason) != (news := (reason is None, is_direct, text)):
            self.is_replayed, self.is_direct, self.reason = news
            log(self.of_last_step())
        if remedy:
            before, self._slow_steps[remedy] = self._slow_steps[remedy], self._slow_steps[remedy] + decoding_steps
            if before < _STEPS_BEFORE_A_WARNING <= before + decoding_steps:
                warn_once(f"Decoding runs several times slower than it could, because {text}. {remedy}")

    def of_last_step(self) -> str:
        if self.is_direct:
            return f"{self.subject} ran its prompt on the fused kernels"
        if self.is_replayed:
            return f"{self.subject} replayed its decoding step as a CUDA graph"
        return self.reason and f"{self.subject} ran eagerly, because {self.reason}"

    def of_fusion(self) -> str:
        counts = ", ".join(f"{count} {kind}" for kind, count in self.fused.items())
        return counts and f"the last graph fused {counts}"
