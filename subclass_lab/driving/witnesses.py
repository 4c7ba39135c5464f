"""Drive one handler, and keep the few plainest calls that show its mistakes."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from subclass_lab.cell.ledger import current_ledger
from subclass_lab.cell.signals import Raised, Signal, Skip
from subclass_lab.cell.thrown import stack_of
from subclass_lab.driving.activations import MOST
from subclass_lab.driving.attempts import Tried
from subclass_lab.driving.choices import OTHER_DTYPE
from subclass_lab.driving.composing import CONFIGURATION
from subclass_lab.driving.judging import mistake_in
from subclass_lab.driving.pool import budget_for, driven_handlers, is_a_product
from subclass_lab.driving.samples import sampled_calls
from subclass_lab.driving.steering import Candidate, Driver, Ground
from subclass_lab.subject.handlers import Handler
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.driven import DrivenCall

_MOST_CALLS, _FEWEST_CALLS, _CALLS_OF_A_CLASS = 400, 30, 3000
_THOROUGH = 6  # times as many
_MOST_REDUCED, _MOST_WITNESSES, _MOST_REASONS = 10, 6, 5
_UNDER_CONDITIONS = 2  # calls that work, each with a path of its own
_CONDITIONS = ("torch.inference_mode()", "torch.no_grad()", "default_dtype(torch.float64)")
_ROUNDS = f"it seems to round its plain operands too, which may cost {MOST:.0%}"


@dataclass
class Hunt:
    """``compared`` counts the calls that ran the handler, and were held to their twins."""

    subject: Subject
    handler: Handler
    ground: Ground
    seed: str
    compared: int = 0
    _stops: dict[object, tuple[int, str, Signal]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._driver = Driver(
            self.handler.name,
            self.ground,
            self.seed,
            budget_for(self.subject, 2 * _FEWEST_CALLS) > _FEWEST_CALLS,
        )
        self._is_a_product = is_a_product(self.handler.name)

    @property
    def misfit(self) -> Skip | None:
        return self._driver.misfit

    def witnesses(self) -> list[DrivenCall]:
        """Wrong results first."""
        failures: dict[object, tuple[Candidate, object]] = {}
        working: dict[object, Candidate] = {}
        for draft, tried in self._tried():
            if sign := self._sign_of(tried):
                failures.setdefault((sign, tried.arcs, draft.unusual), (draft, sign))
            elif tried.stop is None:
                working.setdefault(tried.arcs, draft)
            self._note(tried, bool(sign))
        found: dict[Any, DrivenCall] = {}
        for draft, kind in _varied(list(failures.values())):
            plainest = self._reduced(draft, kind)
            found.setdefault((kind, plainest.unusual), plainest.call)
        witnesses = [call for _, call in sorted(found.items(), key=_how_exotic)][:_MOST_WITNESSES]
        witnesses += self._under_conditions(_plainest(working.values()))
        return [call._replace(shows_in=self._shows_in(call)) for call in dict.fromkeys(witnesses)]

    def _budget(self) -> tuple[int, int]:
        share = _CALLS_OF_A_CLASS // max(len(driven_handlers(self.subject)), 1)
        calls = budget_for(self.subject, min(max(share, _FEWEST_CALLS), _MOST_CALLS))
        times = _THOROUGH if self.subject.thorough else 1
        return calls * times, 4 * times

    def _sign_of(self, tried: Tried) -> tuple[object, ...] | None:
        """The same for calls that go wrong alike. None for one that does not."""
        ledger = current_ledger()
        if isinstance(tried.stop, Exception) and ledger:
            seen = ledger.outcome_of(Raised.of(tried.stop))
            is_a_problem = seen.manner == "accident" or seen.ending == "error"
            return ("raised", seen.symptom.exception, seen.stack[:1]) if is_a_problem else None
        mistake = mistake_in(self.subject, tried, self._is_a_product)
        return mistake and ("wrong", mistake.problem.aspect, mistake.operand, mistake.problem.path)

    def _tried(self) -> Iterator[tuple[Candidate, Tried]]:
        yield from self._driver.drive(*self._budget())
        calls = (
            () if self.compared or self._stops else sampled_calls(self.subject, self.handler.name)
        )
        for call, number in itertools.product(calls, (0, *self.ground.covering)):
            with contextlib.suppress(Skip):
                tried = self.ground.attempt(call.in_configuration(number))
                yield Candidate({}, {}, tried.call), tried

    def _note(self, tried: Tried, is_a_problem: bool) -> None:
        stop = tried.stop
        if not (stop or self.handler.has_run(tried.arcs)):
            stop = Skip("the call was served, but not by this handler")
        self.compared += stop is None
        if stop is None and tried.flaw and not is_a_problem:
            stop = Skip(_ROUNDS)
        if stop and not is_a_problem:
            reason = stack_of(stop)[:1] if isinstance(stop, Exception) else str(stop)
            if reason not in self._stops:
                code = tried.call.code
                ending = Raised.of(stop, code) if isinstance(stop, Exception) else stop
                self._stops[reason] = len(tried.arcs), code, ending

    @property
    def stops(self) -> dict[str, Signal]:
        """By its code, a call of each kind that was not compared. The furthest come first."""
        furthest = sorted(self._stops.values(), key=lambda one: -one[0])[:_MOST_REASONS]
        return {code: ending for _, code, ending in furthest}

    def _sign_at(self, call: DrivenCall) -> object:
        with contextlib.suppress(Skip):
            return self._sign_of(self.ground.attempt(call))
        return None

    def _reduced(self, draft: Candidate, sign: object) -> Candidate:
        """Each choice goes back to the usual one, if the call then still goes wrong alike."""
        for slot in list(draft.picks):
            labels = draft.slots.get(slot, [])
            earlier = labels[: labels.index(draft.picks[slot])] if labels else []
            for label in earlier[: 8 if slot in ("form", "configuration") else 2]:
                simpler = self._driver.draft({**draft.picks, slot: label})
                if simpler and self._sign_at(simpler.call) == sign:
                    draft = simpler
                    break
        return draft

    def _under_conditions(self, working: list[Candidate]) -> Iterator[DrivenCall]:
        working = [draft for draft in working if not draft.call.condition]
        calls = [one.call._replace(condition=c) for c in _CONDITIONS for one in working]
        if (device := self.subject.device.type) in ("cpu", "cuda"):
            autocast = f"torch.autocast({device!r}, torch.bfloat16)"
            drafts = [*working, *(mixed for one in working[:1] for mixed in self._mixed(one))]
            calls += [draft.call._replace(condition=autocast) for draft in drafts]
        signs = set[object]()
        for call in calls:
            with contextlib.suppress(Skip):
                sign = self._sign_of(tried := self.ground.attempt(call))
                self._note(tried, bool(sign))
                if sign and sign not in signs:
                    signs.add(sign)
                    yield call

    def _mixed(self, draft: Candidate) -> list[Candidate]:
        """Under autocast, a layer gets what the one before it gave."""
        slots = [slot for slot, labels in draft.slots.items() if OTHER_DTYPE in labels]
        return list(
            filter(None, (self._driver.draft({**draft.picks, s: OTHER_DTYPE}) for s in slots))
        )

    def _shows_in(self, call: DrivenCall) -> tuple[int, ...]:
        others = range(self.ground.leaders)
        signs = {n: self._sign_at(call.in_configuration(n)) for n in others}
        return tuple(n for n in others if signs[n] == signs[call.configuration])


def _plainest(drafts: Iterable[Candidate]) -> list[Candidate]:
    return sorted(drafts, key=lambda draft: len(draft.unusual))[:_UNDER_CONDITIONS]


def _how_exotic(witness: tuple[Any, DrivenCall]) -> tuple[int, ...]:
    (sign, unusual), call = witness
    kinds = len({member.configuration for member in call.members})
    return sign[0] == "raised", kinds, CONFIGURATION in unusual, len(unusual)


def _varied(failures: list[tuple[Candidate, Any]]) -> list[tuple[Candidate, Any]]:
    """The plainest of each sign first. One with an earlier one's choices, and more, is alike."""
    chosen: list[tuple[Candidate, Any]] = []
    for draft, sign in sorted(failures, key=lambda one: len(one[0].unusual)):
        picks = {(slot, draft.picks[slot]) for slot in draft.unusual}
        earlier = (one for one, its_sign in chosen if its_sign == sign)
        if not any({(slot, one.picks[slot]) for slot in one.unusual} <= picks for one in earlier):
            chosen.append((draft, sign))
    signs = [sign for _, sign in chosen]
    order = sorted(range(len(chosen)), key=lambda n: signs[:n].count(signs[n]))
    return [chosen[n] for n in order[:_MOST_REDUCED]]
