"""Which calls to try on a handler: what is untried, near the calls that ran new code."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from subclass_lab._torch import schemas
from subclass_lab.cell.paths import Arc
from subclass_lab.cell.signals import Skip
from subclass_lab.driving.attempts import Tried
from subclass_lab.driving.composing import (
    CONFIGURATION,
    FORM,
    Composer,
    DoesNotFit,
    Form,
    Picks,
    Slots,
)
from subclass_lab.vocabulary.driven import DrivenCall

_CANDIDATES = 8  # of which the least tried is taken
_MISFITS = 2  # calls that plain tensors may refuse, for each call of the budget
_IDLE = 25  # rounds in a row that find nothing untried
_OF_THE_SCENE = (CONFIGURATION, FORM, "place", "partner")


class Ground(NamedTuple):
    """What the calls of one subject are made of.

    Attributes:
        leaders: how many of the configurations are its own, and no other subject's.
        attempt: raises Skip for a call that does not fit.
    """

    forms: Sequence[Form]
    configurations: int
    leaders: int
    device: str
    attempt: Callable[[DrivenCall], Tried]


class Draft(NamedTuple):
    """``picks`` has a label for each of its slots."""

    picks: Picks
    slots: Slots
    call: DrivenCall


@dataclass
class Driver:
    """The same seed gives the same calls. ``misfit`` says why the latest one could not be made."""

    name: str
    ground: Ground
    seed: str
    misfit: Skip | None = None
    _arcs: set[Arc] = field(default_factory=set)
    _counts: Counter[object] = field(default_factory=Counter)
    _made: set[DrivenCall] = field(default_factory=set)
    _parents: list[Draft] = field(default_factory=list)
    _weights: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._random = random.Random(f"{self.seed} {self.name}")

    def draft(self, picks: Picks) -> Draft | None:
        ground = self.ground
        composer = Composer(picks, ground.forms, ground.configurations, ground.device)
        try:
            call = composer.call(schemas.signatures_of(self.name), ground.leaders)
        except DoesNotFit:
            return None
        slots = {slot: labels for slot, labels in composer.slots.items() if labels[1:]}
        whole = {
            s: picks[s] if picks.get(s) in labels else labels[0] for s, labels in slots.items()
        }
        return Draft(whole, slots, call)

    def drive(self, budget: int, depth: int = 3) -> Iterator[tuple[Draft, Tried]]:
        """Calls that plain tensors take: ``depth`` for each choice, and at most ``budget``."""
        misfits, count, choices = _MISFITS * budget, 0, set[tuple[str, str]]()
        for draft in self._drafts():
            choices.update((slot, one) for slot, labels in draft.slots.items() for one in labels)
            worth = sum(1 if slot in (CONFIGURATION, FORM) else depth for slot, _ in choices)
            if misfits <= 0 or count >= min(budget, worth + depth**2):
                return
            self._made.add(draft.call)
            try:
                tried = self.ground.attempt(draft.call)
            except Skip as reason:
                self.misfit, misfits = self.misfit or reason, misfits - 1
                self._learn(draft, 0.25, weight=0.01 * (len(self._parents) < 8))
                continue
            count += 1
            is_new, works = not tried.arcs <= self._arcs, tried.stop is None
            self._arcs |= tried.arcs
            has_news = any(self._counts[pick] < 1 for pick in draft.picks.items())
            weight = (4 if works else 1) if is_new else works * (1 if has_news else 0.1)
            self._learn(
                draft, 1 if works else 0.4, weight or 0.1 * (max(self._weights, default=0) < 0.1)
            )
            yield draft, tried

    def _learn(self, draft: Draft, share: float, weight: float) -> None:
        """A choice may have been refused for the company that it was in, so that counts less."""
        for key in _keys(draft.picks):
            self._counts[key] += share  # type: ignore[assignment]
        if weight:
            self._parents.append(draft)
            self._weights.append(weight)

    def _drafts(self) -> Iterator[Draft]:
        for number in range(len(self.ground.forms)):  # until one is there to start from
            if max(self._weights, default=0) < 1 and (first := self.draft({FORM: str(number)})):
                yield first
        idle = 0
        while self._parents and idle < _IDLE:
            changed = (self._changed() for _ in range(_CANDIDATES))
            candidates = sorted(changed, key=self._novelty, reverse=True)
            drafts = (self.draft(picks) for picks in candidates if self._novelty(picks))
            draft = next((one for one in drafts if one and one.call not in self._made), None)
            idle = 0 if draft else idle + 1
            if draft:
                yield draft

    def _changed(self) -> Picks:
        """One choice that has been tried little, and perhaps another instance for it."""
        rng = self._random
        [parent] = rng.choices(self._parents, self._weights)
        picks = dict(parent.picks)
        others = [
            (s, one) for s, labels in parent.slots.items() for one in labels if one != picks[s]
        ]
        if others:
            weights = [1 / (0.2 + self._counts[pick]) ** 2 for pick in others]
            picks.update(rng.choices(others, weights))
        if others and rng.random() < 0.5:
            slots = [slot for slot in parent.slots if slot in _OF_THE_SCENE or rng.random() < 0.3]
            slot = rng.choice(slots or list(parent.slots))
            picks[slot] = rng.choice(parent.slots[slot])
        return picks

    def _novelty(self, picks: Picks) -> float:
        """Choices that are untried, and then pairs of them."""
        lacking = ((key, 1 - self._counts[key]) for key in _keys(picks))
        return sum(lack * (6 if len(key) == 2 else 1) for key, lack in lacking if lack > 0)


def _keys(picks: Picks) -> list[tuple[str, ...]]:
    pairs = combinations(sorted(picks.items()), 2)
    return [*picks.items(), *((*first, *second) for first, second in pairs)]
