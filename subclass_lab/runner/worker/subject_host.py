"""Runs the cells of one subject, in whichever process hosts it."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._torch import accelerators, distributed, modes, simulated
from subclass_lab.cell.ledger import Ledger, writing_to
from subclass_lab.cell.paths import Arc, as_data, measuring
from subclass_lab.cell.signals import Signal, Skip, Violation
from subclass_lab.cell.thrown import described, traceback_entries
from subclass_lab.diagnosis.imprecision import without_amplified_rounding
from subclass_lab.diagnosis.tracing import Tracer
from subclass_lab.driving.diverging import divergence_of
from subclass_lab.info import SubclassInfo
from subclass_lab.processes import child
from subclass_lab.processes.child import is_ctrl_c
from subclass_lab.reducers._mixin import ReducibleMixin
from subclass_lab.repro import drafting, whole_scripts
from subclass_lab.repro.sources import new_namespace
from subclass_lab.repro.subject_code import Origin
from subclass_lab.results import LabError
from subclass_lab.runner.worker import info_source
from subclass_lab.runner.worker.as_if_cuda import as_on_cuda
from subclass_lab.runner.worker.catalogue import cells_of, check_for
from subclass_lab.runner.worker.describing import Describer, of_ranks_apart
from subclass_lab.runner.worker.profiling import profile_of
from subclass_lab.subject import targets
from subclass_lab.subject.building import Given, build_subject, name_of, run_setup
from subclass_lab.subject.instances import Subject, seed_everything
from subclass_lab.subject.notes import switched_off
from subclass_lab.subject.own_code import files_of_its_classes, own_functions
from subclass_lab.subject.roles import standing_of
from subclass_lab.vocabulary.address import Address
from subclass_lab.vocabulary.areas import OF_EACH_HANDLER, VARYING
from subclass_lab.vocabulary.cells import Cell, Settings
from subclass_lab.vocabulary.outcomes import Outcome, inconclusive
from subclass_lab.vocabulary.profiles import Divergence, Family, InfoSource, OwnFunction, Profile
from subclass_lab.vocabulary.roles import Standing
from subclass_lab.zoo import controls, references

Source = Address | Family | Given

_BLANK = "its factory gives only zeros, so a lost value would not show"
_USELESS_FORK = (
    "it has no import address, and torch forbids a fork of a process that has run backward or used "
    "a GPU beside an accelerator; move it into a .py file"
)


class SubjectHost:
    """Call ``load``, ``set_up`` or ``set_up_as_rank``, and ``build`` first, in that order."""

    def __init__(self, source: Source, settings: Settings, address: Address | None = None) -> None:
        self._source, self._settings = source, settings
        self._address = source if isinstance(source, Address) else address
        self._attempts = itertools.count()
        self._given: Given
        self._subject: Subject

    def load(self) -> str:
        """Import the subject. Returns its name."""
        with warnings.catch_warnings(action="ignore"):
            self._given = _import(self._source)
        return name_of(self._given)

    def set_up(self, is_beside: bool = False) -> None:
        """With ``is_beside``, it has run in another worker, whose group may have taken a port."""
        accelerators.opened(self._settings.device)
        alone = distributed.meeting_nobody() if is_beside else contextlib.nullcontext()
        with accelerators.as_the_current(self._settings.device), alone:
            run_setup(self._given)

    def is_poisoned(self) -> bool:
        return accelerators.is_poisoned(self._settings.device)

    def require_a_useful_fork(self) -> None:
        if accelerators.is_a_useless_fork():
            raise LabError(_USELESS_FORK)

    def ranks(self) -> int | None:
        """Those that the subject itself needs."""
        if ranks := self._given.ranks if isinstance(self._given, SubclassInfo) else None:
            most, why_not = distributed.most_ranks(self._settings.device.partition(":")[0])
            if ranks > most:
                raise LabError(f"cannot check {name_of(self._given)} on {ranks} ranks: {why_not}")
        return ranks

    def set_up_as_rank(self, rank: int, size: int, store: str) -> None:
        """A distributed subject's setup needs the group. Any other's may start one of its own."""
        if not self.ranks():
            self.set_up(is_beside=True)
        device = distributed.join(rank, size, store, accelerators.opened(self._settings.device))
        child.count_collectives = distributed.collectives_begun
        self._settings = dataclasses.replace(self._settings, device=str(device))
        if self.ranks():
            self.set_up()

    def build(self) -> Profile:
        with self.clean_slate():
            try:
                subject = build_subject(self._given, self._settings.device, self._settings.seed)
                profile = profile_of(subject, self._address)
            except snapshot.TooLarge as error:
                raise LabError(str(error)) from None
        origin = self._source if isinstance(self._source, Family) else self._address
        for number, configured in enumerate(subject.configurations):
            if origin is not None and not subject.info.ranks:
                configured.importer = functools.partial(_reimport, origin, self._settings, number)
            configured.thorough = self._settings.thorough
        self._subject, self._class_files = subject, profile.class_files
        return profile

    def notes(self) -> list[str]:
        """Apart from ``build``, since it runs the class's operators."""
        with self.clean_slate():
            return switched_off(self._subject)

    def standing(self) -> Standing:
        with self.clean_slate():
            return standing_of(self._subject)

    def names_for(self, cell: Cell) -> list[str]:
        [param] = check_for(cell).params
        assert param.of_subject
        with self.clean_slate():
            return list(param.of_subject(self._subject))

    def cell_of_each_handler(self) -> Cell:
        return cells_of(OF_EACH_HANDLER)[0]

    def own_functions(self) -> list[OwnFunction]:
        return own_functions(self._subject.cls)

    def divergence(self) -> Divergence:
        with self.clean_slate():
            return divergence_of(self._subject)

    def run(self, cell: Cell, with_mixin: bool = False) -> Outcome:
        """The compiler reads the class's code rather than runs it, and a control's is no matter."""
        is_only_read = cell.conduct.compiles and not cell.conduct.only_prepares
        if is_only_read or isinstance(self._source, Family):
            return self._run(cell, with_mixin)
        with measuring(self._files_of_its_classes, arcs := set[Arc](), cell.is_traced):
            outcome = self._run(cell, with_mixin)
        return outcome._replace(arcs=as_data(arcs))

    @functools.cached_property
    def _files_of_its_classes(self) -> tuple[str, ...]:
        return files_of_its_classes(self._subject.cls)

    def _subject_of(self, cell: Cell) -> Subject:
        return self._subject.configured(cell.configuration)

    def _run(self, cell: Cell, with_mixin: bool) -> Outcome:
        subject = self._subject_of(cell)
        if cell.of_torch and subject.cls is not Tensor:
            return Outcome("skip", "it checks torch itself, so it runs on plain tensors only")
        outcome = self._attempt(cell, [_mixed_in(subject.cls)] if with_mixin else [])
        if not (cell.ranks or subject.info.ranks or cell.conduct.compiles or with_mixin):
            again = functools.partial(self._attempt, cell)
            outcome = without_amplified_rounding(subject, outcome, again)
        is_in_doubt = cell.conduct.repeats_as_on_cuda and outcome.ending == "pass"
        may_differ = simulated.is_registered() and not (cell.ranks or with_mixin)
        if may_differ and (outcome.failed or is_in_doubt):
            return as_on_cuda(outcome, self._class_files, functools.partial(self._attempt, cell))
        return outcome

    def trace(self, cell: Cell, question: str, *args: Any) -> Any:
        again, relies_on = functools.partial(self._attempt, cell), check_for(cell).relies_on
        tracer = Tracer(self._subject_of(cell), self._class_files, cell, relies_on, again)
        with self.clean_slate():
            return getattr(tracer, question)(*args)

    def _attempt(
        self,
        cell: Cell,
        contexts: Iterable[Any],
        stop_at: int | None = None,
        on_problem: Callable[[], object] = lambda: None,
    ) -> Outcome:
        ledger, call = self._ledger_for(cell, stop_at), self._call_of(cell)
        ledger.on_problem = on_problem
        if self._subject.info.ranks:
            attempt, exceptions = next(self._attempts), itertools.count()
            ledger.others_raise_too = lambda: distributed.all_get_to(
                f"{attempt}/{next(exceptions)}"
            )
        try:
            with self._restoring(), writing_to(ledger), contextlib.ExitStack() as entered:
                for context in contexts:
                    entered.enter_context(context)
                try:
                    returned = call()
                finally:
                    on_problem()
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            ending = ledger.outcome_of(error)
        else:
            ending = Outcome("pass")
            if returned is not None:
                name = type(returned).__name__
                ending = Outcome(
                    "error", f"the check returned a {name}; state what holds with expect()"
                )
            elif self._subject_of(cell).is_blank and ledger.has_compared:
                ending = inconclusive(_BLANK)
        if ledger.read_apart and not (ending.failed or ledger.problems):
            ending = of_ranks_apart(*ledger.read_apart) or ending
        return ledger.summary(ending, self._class_files)

    def _ledger_for(self, cell: Cell, stop_at: int | None) -> Ledger:
        is_own = cell.source is not None  # whose author counts on expect() to end it
        describer = Describer(self._subject_of(cell), self._class_files, is_own)
        asks = cell.conduct.makes_up_calls and cell.check in VARYING
        return Ledger(describer, 0 if is_own else stop_at, asks_the_invariant=asks)

    def _call_of(self, cell: Cell) -> functools.partial[Any]:
        check = check_for(cell)
        arguments = check.arguments(cell.labels) | dict(cell.keywords)
        return functools.partial(check.function, self._subject_of(cell), **arguments)

    @contextlib.contextmanager
    def _ending_at(self, cell: Cell, number: int) -> Iterator[None]:
        with self.clean_slate(), writing_to(self._ledger_for(cell, number)):
            yield

    def script(self, cell: Cell, number: int = 0) -> str | None:
        """For the cell's problem of that number."""
        clean_slate = functools.partial(self._ending_at, cell, number)
        return self._scripter(cell, clean_slate).script(self._call_of(cell), number)

    def whole_script(self, cell: Cell) -> str | None:
        """A copy of the check: for a scenario, or what each of several ranks runs."""
        with self.clean_slate():
            return whole_scripts.script_for(
                self._subject_of(cell), self._origin, self._call_of(cell)
            )

    def outcome_of(self, script: str) -> Outcome:
        try:
            with self._restoring():
                exec(compile(script, "<script>", "exec"), new_namespace())
        except SystemExit:
            return Outcome("skip")
        except (Exception, Signal) as error:
            return Outcome("raised", type(error).__name__)
        return Outcome("pass")

    def draft(self, cell: Cell, path: str) -> None:
        self._scripter(cell, self.clean_slate).draft(self._call_of(cell), path)

    def rerun_script(self, cell: Cell) -> str:
        own = None if cell.source is None else check_for(cell).function
        options = self._settings.unusual()
        return drafting.rerun_script(self._origin, cell.id, own, options)

    @property
    def _origin(self) -> Origin:
        return drafting.origin_of(self._address, self._given)

    def _scripter(self, cell: Cell, clean_slate: Callable[[], Any]) -> drafting.Scripter:
        return drafting.Scripter(self._subject_of(cell), self._origin, clean_slate, cell.conduct)

    def fuzz(self, method: str, *args: Any) -> Any:
        from subclass_lab.fuzz.worker import Fuzzer  # only a search needs Hypothesis

        fuzzer = Fuzzer(self._subject, self.clean_slate, self._origin)
        return getattr(fuzzer, method)(*args)

    def debug(self, cell: Cell, number: int, debugger: Callable[[Any], object]) -> None:
        with self._ending_at(cell, number):
            try:
                self._call_of(cell)()
            except (Exception, Signal) as error:
                debugger(_up_to_the_check(error.__cause__ or error, cell.source is not None))

    def info_source(self) -> InfoSource:
        """In place of ``build``."""
        assert self._address
        subject = None
        with contextlib.suppress(LabError):
            self.build()
            subject = self._subject
        name = subject.info.name if subject else name_of(self._given)
        return info_source.describe(self._address, self._given, subject, name)

    @contextlib.contextmanager
    def clean_slate(self) -> Iterator[None]:
        """Outside a cell, the lab expects no worse of a subject than an ``Exception``."""
        try:
            with self._restoring():
                yield
        except (Exception, Signal):
            raise
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            raise LabError(f"{name_of(self._given)} raised {described(error)}") from error

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        with (
            accelerators.as_the_current(self._settings.device),
            modes.restoring_global_state(),
            modes.filling_empty_tensors(),
            modes.without_blinding_switches(),
            accelerators.without_tf32(),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.set_grad_enabled(True)
            seed_everything(self._settings.seed)
            yield


def _import(source: Source) -> Given:
    if isinstance(source, Address):
        return targets.load(source)
    if not isinstance(source, Family):
        return source
    return (
        references.INFOS[source.name] if source.is_reference else controls.control_info(*source[:4])
    )


def _reimport(source: Source, settings: Settings, configuration: int) -> Callable[[], Subject]:
    torch.set_num_threads(1)
    given = _import(source)
    accelerators.opened(settings.device)
    accelerators.as_the_current(settings.device).__enter__()  # this process ends with the call
    run_setup(given)
    return lambda: build_subject(given, settings.device, settings.seed).configured(configuration)


def _up_to_the_check(error: BaseException, is_own_check: bool) -> Any:
    """Its traceback, cut so that the debugger stops in the check and not in ``expect``."""
    hidden = "subclass_lab." if is_own_check else Violation.__module__
    for entry in traceback_entries(error)[::-1] if isinstance(error, Violation) else ():
        if not entry.tb_frame.f_globals.get("__name__", "").startswith(hidden):
            entry.tb_next = None
            break
    return error.__traceback__


@contextlib.contextmanager
def _mixed_in(cls: type) -> Iterator[None]:
    """Give the class the mixin for a while, as its author would: first among its bases."""
    if issubclass(cls, ReducibleMixin) or cls in torch.nn.Parameter.__mro__:
        raise Skip("the mixin cannot be added")
    bases = cls.__bases__
    cls.__bases__ = (ReducibleMixin, *bases)
    try:
        yield
    finally:
        cls.__bases__ = bases
