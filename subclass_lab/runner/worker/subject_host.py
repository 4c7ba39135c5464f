"""Runs the cells of one subject, in whichever process hosts it."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from subclass_lab import _signals, snapshot
from subclass_lab._causes import Fault
from subclass_lab._outcomes import Outcome
from subclass_lab._signals import Skip, Violation
from subclass_lab._torch import modes, shell
from subclass_lab.oracle.operators import first_faulty_operator
from subclass_lab.reducers._mixin import ReducibleMixin
from subclass_lab.repro import drafting
from subclass_lab.repro.sources import new_namespace
from subclass_lab.results import LabError
from subclass_lab.runner.cells import Cell, Family, InfoSource, Profile, Settings
from subclass_lab.runner.worker import info_source
from subclass_lab.runner.worker.catalogue import check_for
from subclass_lab.runner.worker.outcomes import outcome_of
from subclass_lab.runner.worker.profiling import profile_of
from subclass_lab.subject import targets
from subclass_lab.subject.address import Address
from subclass_lab.subject.building import Given, build_subject, name_of, run_setup
from subclass_lab.subject.instances import Subject, seed_everything
from subclass_lab.subject.traits import is_keyed
from subclass_lab.zoo import controls

Source = Address | Family | Given

_LOOKUPS = ("aten.select.", "aten.index.", "aten.index_select.")


class SubjectHost:
    """Call ``load``, ``set_up`` and ``build`` first, in that order."""

    def __init__(self, source: Source, settings: Settings, address: Address | None = None) -> None:
        self._source, self._settings = source, settings
        self._address = source if isinstance(source, Address) else address
        self._given: Given
        self._subject: Subject

    def load(self) -> str:
        """Import the subject. Returns its name."""
        with warnings.catch_warnings(action="ignore"):
            self._given = _import(self._source)
        return name_of(self._given)

    def set_up(self) -> None:
        run_setup(self._given)

    def build(self) -> Profile:
        with self.clean_slate():
            try:
                subject = build_subject(self._given, self._settings.device, self._settings.seed)
                profile = profile_of(subject, self._address)
            except snapshot.TooLarge as error:
                raise LabError(str(error)) from None
        origin = self._source if isinstance(self._source, Family) else self._address
        if origin is not None:
            subject.importer = functools.partial(_reimport, origin, self._settings)
        subject.thorough = self._settings.thorough
        self._subject = subject
        return profile

    def run(self, cell: Cell, with_mixin: bool = False) -> Outcome:
        subject, call = self._subject, self._call_of(cell)
        if cell.of_torch and subject.cls is not Tensor:
            return Outcome("skip", "it checks torch itself, so it runs on plain tensors only")
        try:
            with self.clean_slate(), _mixed_in(subject.cls, with_mixin):
                returned = call()
        except (Exception, SystemExit) as error:
            outcome = outcome_of(error, subject.cls, cell.source is not None)
            return self._traced(outcome, cell) if outcome.ending == "wrong" else outcome
        if returned is not None:
            name = type(returned).__name__
            return Outcome("error", f"the check returned a {name}; state what holds with expect()")
        return Outcome("pass")

    def _call_of(self, cell: Cell) -> functools.partial[Any]:
        check = check_for(cell)
        return functools.partial(check.function, self._subject, **check.arguments(cell.labels))

    def _traced(self, outcome: Outcome, cell: Cell) -> Outcome:
        """With the first ATen operator that goes wrong, where that says more than the check did."""
        subject, cause = self._subject, outcome.cause
        is_explained = outcome.path or (cause and cause.fault is not Fault.WRONG_OPERATOR)
        # A mode would stop the compiler, and has nothing to see in a round trip.
        is_about_operators = cell.area != "compile" and cell.reducer is None
        if is_explained or not is_about_operators or not shell.has_dispatch(subject.cls):
            return outcome
        with self.clean_slate():
            culprit = first_faulty_operator(subject, self._call_of(cell))
        if culprit is None:
            return outcome
        with self.clean_slate():
            if culprit.operator.startswith(_LOOKUPS) and is_keyed(subject):
                return Outcome("skip", "it looks rows up by key, not by position")
        message = f"{outcome.message}; underneath, {culprit.operator} {culprit.symptom}"
        return outcome._replace(message=message, cause=culprit.cause, operator=culprit.operator)

    def script(self, cell: Cell) -> str | None:
        return self._scripter().script(self._call_of(cell))

    def draft(self, cell: Cell, path: str) -> None:
        self._scripter().draft(self._call_of(cell), path)

    def rerun_script(self, cell: Cell) -> str:
        own = None if cell.source is None else check_for(cell).function
        options = self._settings.unusual()
        return drafting.rerun_script(self._scripter().origin, cell.id, own, options)

    def execute(self, script: str) -> None:
        """To see whether a draft stops the process."""
        with self.clean_slate(), contextlib.suppress(Exception, SystemExit):
            exec(compile(script, "<script>", "exec"), new_namespace())

    def _scripter(self) -> drafting.Scripter:
        return drafting.Scripter(self._subject, self._address, self._given, self.clean_slate)

    def fuzz(self, method: str, *args: Any) -> Any:
        from subclass_lab.fuzz.worker import Fuzzer  # only a search needs Hypothesis

        fuzzer = Fuzzer(self._subject, self.clean_slate, self._scripter().origin)
        return getattr(fuzzer, method)(*args)

    def debug(self, cell: Cell, debugger: Callable[[Any], object]) -> None:
        with self.clean_slate():
            try:
                self._call_of(cell)()
            except Exception as error:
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
        with (
            modes.restoring_global_state(),
            modes.filling_empty_tensors(),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.set_grad_enabled(True)
            seed_everything(self._settings.seed)
            yield


def _import(source: Source) -> Given:
    if isinstance(source, Address):
        return targets.load(source)
    return controls.control_info(*source) if isinstance(source, Family) else source


def _reimport(source: Source, settings: Settings) -> Callable[[], Subject]:
    torch.set_num_threads(1)
    given = _import(source)
    run_setup(given)
    return lambda: build_subject(given, settings.device, settings.seed)


def _up_to_the_check(error: BaseException, is_own_check: bool) -> Any:
    """Its traceback, cut so that the debugger stops in the check and not in ``expect``."""
    hidden = "subclass_lab." if is_own_check else Violation.__module__
    for entry in _signals.traceback_entries(error)[::-1] if isinstance(error, Violation) else ():
        if not entry.tb_frame.f_globals.get("__name__", "").startswith(hidden):
            entry.tb_next = None
            break
    return error.__traceback__


@contextlib.contextmanager
def _mixed_in(cls: type, wanted: bool) -> Iterator[None]:
    """Give the class the mixin for a while, as its author would: first among its bases."""
    if not wanted:
        yield
        return
    if issubclass(cls, ReducibleMixin) or cls in torch.nn.Parameter.__mro__:
        raise Skip("the mixin cannot be added")
    bases = cls.__bases__
    cls.__bases__ = (ReducibleMixin, *bases)
    try:
        yield
    finally:
        cls.__bases__ = bases
