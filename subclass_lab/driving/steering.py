"""Which calls to try on a handler: plain ones, then what is untried near those with new paths."""

import random
from collections import defaultdict, deque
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

_CANDIDATES = 6  # of which the least tried is taken
_IDLE = 20  # rounds in a row that find nothing untried
_OF_THE_SCENE = (CONFIGURATION, FORM, "place", "partner")
_OF_THE_STRUCTURE = ("overload", "place", "layout")
# What a call takes from the budget, and how far it counts as a trial of its choices. One that is
# refused may be so for the company that a choice was in.
_WORKS, _IS_REFUSED, _DOES_NOT_FIT = 1.0, 0.4, 0.25


class Ground(NamedTuple):
    """What the calls of one subject are made of.

    Attributes:
        leaders: how many of the configurations are its own, and no other subject's.
        covering: a few of those, among which each option has each of its other values.
        attempt: raises Skip for a call that does not fit.
    """

    forms: Sequence[Form]
    configurations: int
    leaders: int
    covering: Sequence[int]
    device: str
    attempt: Callable[[DrivenCall], Tried]


class Candidate(NamedTuple):
    """``picks`` has a label for each of its slots."""

    picks: Picks
    slots: Slots
    call: DrivenCall

    @property
    def unusual(self) -> frozenset[str]:
        return frozenset(slot for slot, label in self.picks.items() if label != self.slots[slot][0])


@dataclass
class Driver:
    """The same seed gives the same calls.

    Attributes:
        is_complete: each choice is tried alone, which then takes half as much from the budget.
        misfit: why the first call could not be made, that could not.
    """

    name: str
    ground: Ground
    seed: str
    is_complete: bool = False
    misfit: Skip | None = None
    _is_owed: bool = False
    _arcs: set[Arc] = field(default_factory=set)
    _paths: int = 0  # calls after the first that ran new code
    _counts: dict[object, float] = field(default_factory=lambda: defaultdict(float))
    _made: set[DrivenCall] = field(default_factory=set)
    _parents: list[Candidate] = field(default_factory=list)
    _weights: list[float] = field(default_factory=list)
    _urgent: deque[Picks] = field(default_factory=deque)
    _working: dict[str, Candidate] = field(default_factory=dict)  # the first on each form

    def __post_init__(self) -> None:
        self._random = random.Random(f"{self.seed} {self.name}")

    def draft(self, picks: Picks) -> Candidate | None:
        ground = self.ground
        composer = Composer(picks, ground.forms, ground.configurations, ground.device)
        try:
            call = composer.call(schemas.signatures_of(self.name), ground.leaders)
        except DoesNotFit:
            return None
        slots = {slot: labels for slot, labels in composer.slots.items() if labels[1:]}
        whole = {s: picks[s] if picks.get(s) in slots[s] else slots[s][0] for s in slots}
        return Candidate(whole, slots, call)

    def drive(self, budget: float, depth: int = 4) -> Iterator[tuple[Candidate, Tried]]:
        """Calls that plain tensors take: ``depth`` for each choice and path, up to the budget."""
        spent, worth, known = 0.0, 2.0 * depth, set[tuple[str, str]]()
        for draft in self._drafts():
            for pick in {(s, one) for s, labels in draft.slots.items() for one in labels} - known:
                known.add(pick)
                worth += depth / 4 if pick[0] in (CONFIGURATION, FORM) else depth
            if spent >= min(budget, worth + depth * 2 * self._paths) and not self._is_owed:
                return
            self._made.add(draft.call)
            try:
                tried = self.ground.attempt(draft.call)
            except Skip as reason:
                self.misfit = self.misfit or reason
                spent += self._learn(draft, _DOES_NOT_FIT, 0.01 * (len(self._parents) < 8))
                continue
            spent += self._learn(
                draft, _IS_REFUSED if tried.stop else _WORKS, self._heed(draft, tried)
            )
            yield draft, tried

    def _heed(self, draft: Candidate, tried: Tried) -> float:
        """How likely a later call is to start from this one."""
        if not tried.stop:
            self._working.setdefault(draft.picks.get(FORM, "0"), draft)
        if not tried.arcs <= self._arcs:
            self._paths += bool(self._arcs)
            self._arcs |= tried.arcs
            others = (0, *self.ground.covering)
            self._urgent.extend({**draft.picks, CONFIGURATION: str(n)} for n in others)
            return 1 if tried.stop else 4
        if tried.stop:
            return 0 if self._working else 0.1
        return 1 if any(self._counts[pick] < 1 for pick in draft.picks.items()) else 0.1

    def _learn(self, draft: Candidate, share: float, weight: float) -> float:
        for key in _keys(draft.picks):
            self._counts[key] += share
        if weight:
            self._parents.append(draft)
            self._weights.append(weight)
        return share / 2 if self._is_owed else share

    def _drafts(self) -> Iterator[Candidate]:
        for picks in self._plans():
            while self._urgent:
                yield from self._if_new(self._urgent.popleft())
            yield from self._if_new(picks)

    def _if_new(self, picks: Picks) -> list[Candidate]:
        draft = self.draft(picks)
        return [draft] if draft and draft.call not in self._made else []

    def _plans(self) -> Iterator[Picks]:
        """Each choice alone on the first form; each other form; then others, and random ones."""
        firsts = [self.draft({FORM: str(number)}) for number in range(len(self.ground.forms))]
        for first in filter(None, firsts):
            is_the_start = not self._working
            yield first.picks
            if first.picks.get(FORM, "0") not in self._working:
                yield from _varied(first, _OF_THE_STRUCTURE)
            if is_the_start and self._working and self.is_complete:
                self._is_owed = True
                yield from self._each_choice_alone(next(iter(self._working.values())))
                self._is_owed = False
        alone, idle = (
            deque(p for one in self._other_starts(firsts) for p in self._each_choice_alone(one)),
            0,
        )
        while self._parents and (idle < _IDLE or alone):
            if alone:
                yield alone.popleft()
            count = len(self._made)
            best = max((self._changed() for _ in range(_CANDIDATES)), key=self._novelty)
            if self._novelty(best):
                yield best
            idle = 0 if len(self._made) > count else idle + 1

    def _each_choice_alone(self, start: Candidate) -> Iterator[Picks]:
        """With what each choice opens: an optional argument, for one, can go by keyword."""
        opened = set[frozenset[str]]()
        for picks in _varied(start, [slot for slot in start.slots if slot != FORM]):
            yield picks
            if (draft := self.draft(picks)) and draft.unusual not in opened:
                opened.add(draft.unusual)
                yield from _varied(draft, [slot for slot in draft.slots if slot not in start.slots])

    def _other_starts(self, firsts: list[Candidate | None]) -> list[Candidate]:
        """The library's own states, the other places, and a new instance of another rank."""
        forms, working = self.ground.forms, self._working
        states = [
            working[str(n)] for n, form in enumerate(forms) if form.is_a_state and str(n) in working
        ]
        by_rank: dict[int, Candidate] = {}
        for number, (form, first) in enumerate(zip(forms, firsts, strict=True)):
            if first and not form.member.steps:
                by_rank.setdefault(len(form.shape), working.get(str(number), first))
        usual = [*working.values()][:1]
        places = [self.draft(picks) for one in usual for picks in _varied(one, ["place"])]
        return [*states[:2], *[*by_rank.values()][:2], *filter(None, places)]

    def _changed(self) -> Picks:
        """One choice that has been tried little, and perhaps another instance for it."""
        rng = self._random
        [parent] = rng.choices(self._parents, self._weights)
        picks = dict(parent.picks)
        if not picks:
            return picks
        every = [(slot, label) for slot, labels in parent.slots.items() for label in labels]
        weights = [(pick not in picks.items()) / (0.2 + self._counts[pick]) ** 2 for pick in every]
        picks.update(rng.choices(every, weights))
        if rng.random() < 0.7:
            slots = [slot for slot in parent.slots if slot in _OF_THE_SCENE or rng.random() < 0.3]
            slot = rng.choice(slots or list(parent.slots))
            picks[slot] = rng.choice(parent.slots[slot])
        return picks

    def _novelty(self, picks: Picks) -> float:
        """Choices that are untried, and then pairs of them."""
        lacking = ((key, 1 - self._counts.get(key, 0)) for key in _keys(picks))
        return sum(lack * (3 if len(key) == 2 else 1) for key, lack in lacking if lack > 0)


def _varied(draft: Candidate, slots: Sequence[str]) -> list[Picks]:
    return [{**draft.picks, slot: one} for slot in slots for one in draft.slots.get(slot, ())]


def _keys(picks: Picks) -> list[tuple[str, ...]]:
    pairs = combinations(sorted(picks.items()), 2)
    return [*picks.items(), *((*first, *second) for first, second in pairs)]
