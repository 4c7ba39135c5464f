"""Runs the cells of one subject, in whichever process hosts it."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from subclass_lab import _process, snapshot
from subclass_lab._location import user_line
from subclass_lab._torch import files, lookup, modes, shell
from subclass_lab.checks import CHECKS, Check
from subclass_lab.checks._audit import first_faulty_operator
from subclass_lab.checks._building import Given, build_subject, name_of
from subclass_lab.checks._signals import LabBug, Raised, Refused, Skip, Violation
from subclass_lab.checks._subject import Subject, seed_everything
from subclass_lab.reducers import ReducibleMixin
from subclass_lab.repro.script import new_namespace
from subclass_lab.results import LabError, matches
from subclass_lab.runner import starter, targets
from subclass_lab.runner.cells import (
    Address,
    Family,
    Labels,
    Outcome,
    Profile,
    Settings,
    Starter,
    unknown_selector,
)
from subclass_lab.runner.plan import all_cells
from subclass_lab.runner.scripting import Scripter
from subclass_lab.zoo import controls

Source = Address | Family | Given

_LOOKUPS = ("aten.select.", "aten.index.", "aten.index_select.")


class Bench:
    """Methods return a LabError rather than raise it, so that it reaches the runner as it is."""

    def __init__(self, source: Source, settings: Settings, address: Address | None = None) -> None:
        self._source, self._settings = source, settings
        self._address = source if isinstance(source, Address) else address
        self._given: Given
        self._subject: Subject

    def load(self) -> str | LabError:
        """Import the subject and run its ``setup``. Returns its name."""
        try:
            with warnings.catch_warnings(action="ignore"):
                self._given = _import(self._source)
        except LabError as error:
            return error
        return name_of(self._given)

    def set_up(self) -> LabError | None:
        try:
            _set_up(self._given)
        except LabError as error:
            return error
        return None

    def build(self) -> Profile | LabError:
        with self._clean_slate():
            try:
                subject = build_subject(self._given, self._settings.device, self._settings.seed)
                family = _family(subject)
            except (LabError, snapshot.TooLarge) as error:
                return LabError(str(error))
        origin = self._source if isinstance(self._source, Family) else self._address
        if origin is not None:
            subject.importer = functools.partial(_reimport, origin, self._settings)
        subject.thorough = self._settings.thorough
        self._subject = subject
        expected = dict(subject.info.expected_failures)
        cells = all_cells(list(expected)) if expected else []
        counts = {glob: sum(matches(glob, cell.id) for cell in cells) for glob in expected}
        for glob in (glob for glob, count in counts.items() if not count):
            return LabError(
                f"in the expected_failures of {subject.info.name}, {unknown_selector(glob, cells)}"
            )
        class_files = _class_files(subject.cls)
        return Profile(subject.info.name, family, subject.notes, expected, counts, class_files)

    def run(self, check_id: str, labels: Labels, with_mixin: bool = False) -> Outcome:
        outcome = self._run(check_id, labels, with_mixin)
        if outcome.stack and lookup.is_gone(outcome.message, outcome.stack[0].file):
            return Outcome(
                "skip", f"this torch lacks a private API that it needs: {outcome.message}"
            )
        return outcome

    def _run(self, check_id: str, labels: Labels, with_mixin: bool) -> Outcome:
        check, subject = CHECKS[check_id], self._subject
        if check.of_torch and subject.cls is not Tensor:
            return Outcome("skip", "it checks torch itself, so it runs on plain tensors only")
        try:
            with self._clean_slate(), _mixed_in(subject.cls, with_mixin):
                check.function(subject, **check.arguments(labels))
        except (Skip, snapshot.TooLarge) as reason:
            return Outcome("skip", str(reason))
        except Violation as violation:
            return self._traced(violation, check, labels)
        except Raised as raised:
            if isinstance(raised, Refused):
                return Outcome("refused", raised.message, None, None, raised.stack, raised.operator)
            return Outcome("raised", raised.message, stack=raised.stack)
        except _process.Died as death:
            return Outcome("crash", f"the other process {death.how}", stack=death.stack)
        except _process.TimedOut as hang:
            return Outcome("timeout", "the other process did not finish", stack=hang.stack)
        except (LabBug, _process.RemoteError) as error:
            return Outcome("error", str(error))
        except (Exception, SystemExit) as error:
            described = Raised.of(error)
            return Outcome("raised", described.message, stack=described.stack)
        return Outcome("pass")

    def script(self, check_id: str, labels: Labels) -> str | None:
        check = CHECKS[check_id]
        return self.scripter().script(check.function, check.arguments(labels))

    def draft(self, check_id: str, labels: Labels, path: str) -> None:
        check = CHECKS[check_id]
        self.scripter().draft(check.function, check.arguments(labels), path)

    def execute(self, script: str) -> None:
        """To see whether a draft stops the process."""
        with self._clean_slate(), contextlib.suppress(Exception, SystemExit):
            exec(compile(script, "<script>", "exec"), new_namespace())

    def scripter(self) -> Scripter:
        return Scripter(self._subject, self._address, self._given, self._clean_slate)

    def fuzz(self, method: str, *args: Any) -> Any:
        from subclass_lab.runner.fuzzer import Fuzzer  # only a search needs Hypothesis

        return getattr(Fuzzer(self._subject, self._clean_slate, self.scripter()), method)(*args)

    def debug(self, check_id: str, labels: Labels, debugger: Callable[[Any], object]) -> None:
        check = CHECKS[check_id]
        with self._clean_slate():
            try:
                check.function(self._subject, **check.arguments(labels))
            except Exception as error:
                debugger((error.__cause__ or error).__traceback__)

    def starter(self) -> Starter:
        """Call it after ``set_up``."""
        assert self._address
        subject = None if isinstance(self.build(), LabError) else self._subject
        name = subject.info.name if subject else name_of(self._given)
        return starter.describe(self._address, self._given, subject, name)

    def _traced(self, violation: Violation, check: Check, labels: Labels) -> Outcome:
        outcome = Outcome("wrong", violation.message, violation.cause, violation.path)
        subject = self._subject
        is_explained = violation.path or not (violation.cause or "wrong").startswith("wrong")
        # A mode would stop the compiler, and has nothing to see in a round trip.
        is_about_operators = check.area != "compile" and "reducer" not in dict(labels)
        if is_explained or not is_about_operators or not shell.has_dispatch(subject.cls):
            return outcome
        with self._clean_slate():
            again = functools.partial(check.function, subject, **check.arguments(labels))
            culprit = first_faulty_operator(subject, again)
        if culprit is None:
            return outcome
        if culprit.operator.startswith(_LOOKUPS):
            with self._clean_slate():
                if subject.is_keyed:
                    return Outcome("skip", "it looks rows up by key, not by position")
        message = f"{violation.message}; underneath, {culprit.operator} {culprit.symptom}"
        return outcome._replace(message=message, cause=culprit.cause, operator=culprit.operator)

    @contextlib.contextmanager
    def _clean_slate(self) -> Iterator[None]:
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


def _set_up(given: Given) -> None:
    if setup := getattr(given, "setup", None):
        try:
            setup()
        except (Exception, SystemExit) as error:
            raised = Raised.of(error)
            line = user_line(raised.stack)
            where = f"\n  at {line}" if line else ""
            raise LabError(
                f"the setup of {name_of(given)} raised {raised.message}{where}"
            ) from None


def _reimport(source: Source, settings: Settings) -> Callable[[], Subject]:
    torch.set_num_threads(1)
    given = _import(source)
    _set_up(given)
    return lambda: build_subject(given, settings.device, settings.seed)


def _family(subject: Subject) -> Family:
    instance = subject.make()
    tensors = [
        part
        for _, part in snapshot.walk(instance, subject.info.ignore)
        if isinstance(part, Tensor) and shell.kind_of(part) is not shell.Kind.COMPOUND
    ]
    shells = [shell.shell_of(tensor) for tensor in tensors]
    # An inner tensor's flags count too: torch treats them as it would the outer one's.
    flags = {name: value for one in reversed(shells) for name, value in one.flags.items()}
    if _mirrors_bits(subject):
        flags.update([controls.MIRRORS_BITS])
    unusual = {str(one.dtype) for one in shells if one.dtype not in files.STORAGE_DTYPES}
    return Family(
        controls.family_of(instance),
        tuple(sorted(flags.items())),
        tuple(sorted(name.removeprefix("torch.") for name in unusual)),
    )


def _mirrors_bits(subject: Subject) -> bool:
    try:
        view = subject.wrap(subject.recipe._replace(dtype=torch.complex64).dense()).conj()
        return shell.kind_of(view) is shell.Kind.WRAPPER and view.is_conj()
    except Exception:
        return False


def _class_files(cls: type) -> frozenset[str]:
    found = set()
    for base in cls.__mro__:
        if base not in (*torch.nn.Parameter.__mro__, ReducibleMixin):
            with contextlib.suppress(TypeError, OSError):
                found.add(inspect.getfile(base))
    return frozenset(found)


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
