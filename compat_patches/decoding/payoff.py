"""Decides when a capture will pay. All amounts are in eager steps, and nothing is timed, so a script repeats itself.

A capture is certain to pay only if the caller is sure to run enough steps. Any other is a bet, which is made once a
shape has cost as much eagerly as its capture would, and only while the earlier bets have been repaid. A script
has few prompts, and its user waits for each. So there the bet comes sooner, and nobody is sure of more. It comes later
for the prompts of long answers, which are a small part of their calls.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ..graphs.reason import Reason

BREAK_EVEN = 16  # the replays that repay a capture
PROMPT_PATIENCE = 3  # the prompts of one shape that run eagerly first
_PROMPT_SAVING = 0.5  # of an eager step. A replay of many tokens keeps the GPU busy for a good part of that
_BEFORE_A_LONG_ANSWER = 0.25  # what a prompt counts towards that patience, if BREAK_EVEN steps may follow it
_ALLOWANCE = 0.1  # of each eager step, towards another bet
_MAX_KEYS = 256


class Outlook(NamedTuple):
    """How many steps of this shape the caller will run, this one included."""

    at_least: int = 1
    at_most: float = float("inf")
    answer: float = 0  # the most decoding steps that will follow a prompt


class _Failure(NamedTuple):
    reason: Reason
    wait: int  # eager steps until the next attempt


class Payoff:
    def __init__(self, of_prompts: bool = False) -> None:
        self._debt, self._is_first, self._of_prompts = 0.0, True, of_prompts
        self._eager_steps: dict[Hashable, float] = {}  # since the last attempt
        self._failures: dict[Hashable, _Failure] = {}

    def objection(self, key: Hashable, outlook: Outlook) -> Reason | None:
        """Why a step of this shape should run eagerly for now, if so. It then counts as having done that."""
        spent, is_first_chance = self._eager_steps.get(key, 0), self._is_first and outlook.at_most >= BREAK_EVEN
        if failure := self._failures.get(key):
            reason = failure.reason if spent < failure.wait else None
        elif not self._of_prompts and (outlook.at_least >= BREAK_EVEN + self._debt or is_first_chance):
            reason = None
        elif spent < (PROMPT_PATIENCE if self._of_prompts else BREAK_EVEN) or self._debt:
            reason = Reason(f"a new graph takes {BREAK_EVEN} steps to pay, and such calls were too few or too short")
        else:
            reason = None
        if reason:
            if len(self._eager_steps) > _MAX_KEYS:
                self._eager_steps.clear()
            is_minor = self._of_prompts and outlook.answer >= BREAK_EVEN
            self._eager_steps[key] = spent + (_BEFORE_A_LONG_ANSWER if is_minor else 1)
            self._repay(_ALLOWANCE)
        return reason

    def is_wanted(self, key: Hashable) -> bool:
        """Whether steps of this shape are waiting for a graph."""
        return key in self._eager_steps and key not in self._failures

    def refused(self, key: Hashable) -> None:
        """For what the user may undo at any time. Finding it out costs about a step, so it is not asked at each."""
        self._is_first = False
        self._eager_steps.pop(key, None)

    def captured(self, key: Hashable) -> None:
        self._debt += 0 if self._is_first else BREAK_EVEN
        self._is_first = False
        self._eager_steps.pop(key, None)
        self._failures.pop(key, None)

    def replayed(self) -> None:
        self._repay(_PROMPT_SAVING if self._of_prompts else 1)

    def failed(self, key: Hashable, reason: Reason, may_pass: bool) -> None:
        """No failure is final. One that may pass is tried again at once, and each repeat waits four times as long."""
        before = self._failures.get(key)
        least = BREAK_EVEN if may_pass else 16 * BREAK_EVEN
        wait = 0 if before is None and may_pass else max(least, 4 * before.wait if before else 0)
        self._failures[key] = _Failure(reason, wait)
        self._eager_steps.pop(key, None)

    def _repay(self, steps: float) -> None:
        self._debt = max(self._debt - steps, 0.0)
