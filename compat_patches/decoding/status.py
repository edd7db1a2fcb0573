"""What the user chooses about a model's decoding, and what became of it. This file imports no kernel."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..engine.messages import log


@dataclass(frozen=True)
class Options:
    fuse: bool = False  # whether known modules run on our fused kernels, or keep their own code inside the graph


@dataclass
class Status:
    """Of the model's last step."""

    is_replayed: bool = False
    reason: str = ""  # why it ran eagerly
    fused: dict[str, int] = field(default_factory=dict)  # how many modules of each kind the last capture fused

    def note(self, reason: str | None) -> None:
        """None for a step that was replayed."""
        if (self.is_replayed, self.reason) != (news := (reason is None, reason or "")):
            self.is_replayed, self.reason = news
            log(self.of_last_step())

    def of_last_step(self) -> str:
        if self.is_replayed:
            return "generate replayed its decoding step as a CUDA graph"
        return self.reason and f"generate ran eagerly, because {self.reason}"

    def of_fusion(self) -> str:
        counts = ", ".join(f"{count} {kind}" for kind, count in self.fused.items())
        return counts and f"the last graph fused {counts}"
