"""``watch``, and the report of what it saw."""

import contextlib
import os
import platform
import re
import tempfile
from collections.abc import Iterator
from inspect import isfunction
from pathlib import Path
from typing import Self

import torch

from subclass_lab._torch import dispatch, handlers, shell
from subclass_lab.diagnosis import advice, headings
from subclass_lab.results import BUILD_ID, LabError, Report, Result
from subclass_lab.user_files import access
from subclass_lab.vocabulary.outcomes import Outcome
from subclass_lab.vocabulary.words import plural, printable
from subclass_lab.watching import sampling
from subclass_lab.watching.findings import Finding
from subclass_lab.watching.observer import Observer, Record

RULE = "An operator gives, writes and leaves alone what it does for plain tensors."
NOTHING_SEEN = "no operator was called on a torch.Tensor subclass, so there was nothing to watch"
_BOILERPLATE = re.compile(r"^aten\.|^torch\.(nn\.functional\.|Tensor\.)?|\.default$")
_TRUSTED = ("builtins", "torch", "subclass_lab")
_open: list["Watch"] = []


class Watch:
    """``report`` holds what it has seen so far."""

    def __init__(self, repro_dir: str | os.PathLike[str] | None, strict: bool) -> None:
        if repro_dir:
            access.make_directory(Path(repro_dir))
        self._folder, self._strict = repro_dir and Path(repro_dir).absolute(), strict
        self._observer = Observer(self._saved)
        self._graphs_before, self._graphs = 0, 0

    def __enter__(self) -> Self:
        if _open:
            _open[-1]._observer.interposer.__exit__()  # the inner watch takes over
        _open.append(self)
        self._graphs_before = handlers.graphs_compiled()
        self._observer.interposer.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._observer.interposer.__exit__()
        self._graphs += handlers.graphs_compiled() - self._graphs_before
        _open.remove(self)
        if _open:
            _open[-1]._observer.interposer.__enter__()

    @property
    def report(self) -> Report:
        by_class: dict[type, dict[str, Record]] = {}
        for (cls, func), record in list(self._observer.records.items()):
            name = dispatch.name_of_operator(func)
            _merge(by_class.setdefault(cls, {}), name, record)
        results, notes = [], dict[str, list[str]]()
        for cls, records in by_class.items():
            name = cls.__name__ if cls.__name__ not in notes else f"{cls.__name__} ({len(notes)})"
            notes[name] = [*_summary(records), *_unseen_methods(cls)]
            results += [_result(name, cls, *item) for item in sorted(records.items())]
        if self._graphs > 0:
            unseen = f"it made {plural(self._graphs, 'graph')}; what it traced was not seen"
            notes["torch.compile"] = [unseen]
        if not results:
            why = NOTHING_SEEN + " outside of torch.compile" * (self._graphs > 0)
            results = [Result("the program", BUILD_ID, "setup", "error", message=why)]
        versions = {"torch": str(torch.__version__), "python": platform.python_version()}
        return Report(versions | {"device": "any"}, tuple(results), notes, strict=self._strict)

    def _saved(self, finding: Finding) -> Finding:
        """At once, since the program may never end in good order."""
        if finding.script is None:
            return finding
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="subclass-lab-watch-"))
        words = "-".join(re.findall(r"\w+", finding.message.partition("(")[0], re.ASCII))
        with contextlib.suppress(OSError, LabError):
            handle, path = tempfile.mkstemp(".py", f"watch-{words}-", self._folder)
            os.close(handle)
            Path(path).with_suffix(".pickle").write_bytes(finding.operands)
            said = printable(" ".join(f"{finding.message}, at {finding.location}".split()))
            access.write(Path(path), f"#\n#\n# Seen: {said}\n\n{finding.script}", "script")
            finding = finding._replace(repro=path)
        return finding._replace(operands=b"")


def watch(*, repro_dir: str | os.PathLike[str] | None = None, strict: bool = False) -> Watch:
    """Compare each operator on a subclass with its dense twin: ``with watch() as run:``.

    ``run.report`` then has a result for each class and operator. The script of a finding goes into
    ``repro_dir``, or else into a new temporary directory. With ``strict``, warnings fail it too.
    """
    return Watch(repro_dir, strict)


def _merge(records: dict[str, Record], name: str, record: Record) -> None:
    """Several functions may go by one name."""
    total = records.setdefault(name, Record())
    total.calls += record.calls
    total.compared += record.compared
    total.skipped += record.skipped
    total.finding = record.finding if record.has_failed else total.finding or record.finding


def _why_skipped(record: Record) -> str:
    return record.skipped.most_common(1)[0][0] if record.skipped else "the class raised or declined"


def listed(operators: list[str]) -> str:
    return ", ".join(sorted({_BOILERPLATE.sub("", name) for name in operators}))


def _summary(records: dict[str, Record]) -> Iterator[str]:
    calls, compared = (sum(getattr(r, n) for r in records.values()) for n in ("calls", "compared"))
    if compared:
        names = listed([name for name, record in records.items() if record.compared])
        yield f"compared {compared} of {plural(calls, 'call')}: {names}"
    reasons: dict[str, list[str]] = {}
    for name, record in records.items():
        if record.skipped or not record.compared:
            reasons.setdefault(_why_skipped(record), []).append(name)
    yield from (f"skipped, as {reason}: {listed(names)}" for reason, names in reasons.items())


def _unseen_methods(cls: type) -> Iterator[str]:
    """An override runs above the handlers, so only the operators that it calls are compared."""
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _TRUSTED]
    names = [name for base in own for name, member in vars(base).items() if isfunction(member)]
    methods = [name for name in names if callable(getattr(torch.Tensor, name, None))]
    if computing := [n for n in methods if not sampling.why_not(getattr(torch.Tensor, n))]:
        yield f"not compared as a whole, as it overrides them: {listed(computing)}"


def _result(subject: str, cls: type[torch.Tensor], operator: str, record: Record) -> Result:
    cell = subject, f"watch.operator[op={operator}]", "watch"
    if not (finding := record.finding):
        counts = f"compared {record.compared} of {plural(record.calls, 'call')}"
        if record.compared:
            return Result(*cell, "pass", message=counts, rule=RULE, operator=operator)
        return Result(*cell, "skip", message=_why_skipped(record), rule=RULE, operator=operator)
    seen = Outcome("wrong", finding.message)
    return Result(
        *cell,
        "warn" if finding.is_mild else "fail",
        "wrong",
        finding.message,
        location=finding.location,
        rule=RULE,
        fix=advice.fix_for(finding.cause, None, shell.has_dispatch(cls)),
        cause=str(finding.cause),
        operator=operator,
        repro=finding.repro,
        heading=headings.heading_of(seen, advice.mistake_of(finding.cause), operator),
        harm="low" if finding.is_mild else "high",
    )
