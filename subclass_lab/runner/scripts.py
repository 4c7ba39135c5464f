"""A script for each finding: getting its text from a worker, and saving it."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from subclass_lab.fuzz.program import Program
from subclass_lab.processes.stops import NO_ANSWER, Died, TimedOut, stopped
from subclass_lab.results import FINDINGS, Report, Result, findings
from subclass_lab.runner.controls import Controls
from subclass_lab.runner.executors import Executor
from subclass_lab.runner.launcher import on_ranks
from subclass_lab.runner.plan import Plan, Target
from subclass_lab.user_files import access
from subclass_lab.vocabulary.address import Address
from subclass_lab.vocabulary.cells import Cell
from subclass_lab.vocabulary.outcomes import STOPS, Outcome
from subclass_lab.vocabulary.words import printable

_CELLS_TRIED = 4  # of one finding
_NAME_LENGTH = 110
_WRITING_SECONDS = 60.0


def prepare(directory: Path) -> None:
    access.make_directory(directory)
    access.require_writable(directory / "script.py", "scripts")


def _scripted(results: Iterable[Result], target: Target) -> list[list[Result]]:
    """Each finding; and by itself each cell that turns a workflow red, as the evidence for that."""
    reds = [r for r in results if r.status in (*FINDINGS, "unsupported")]
    return findings(reds) + [[r] for r in reds if r.id in target.red_cells]


class ScriptJob(NamedTuple):
    """Write one script for a finding, and put it into its target."""

    cells: list[Cell]
    first: Result

    @classmethod
    def for_findings(cls, target: Target) -> list["ScriptJob"]:
        results, cell_of = target.results.values(), {i: v.cell for i, v in target.verdicts.items()}
        # Stock torch first: such a script needs nothing of this package.
        return [
            cls(sorted((cell_of[r.id] for r in group), key=lambda c: c.reducer == "lab"), group[0])
            for group in _scripted(results, target)
        ]

    @property
    def is_local(self) -> bool:
        return any(cell.is_local for cell in self.cells)

    def run(self, target: Target, executor: Executor, controls: Controls) -> Iterator[Result]:
        assert target.profile
        if self.cells[0].id in target.scripts:
            return iter(())
        for cell in self.cells[: 1 if self.first.kind in STOPS else _CELLS_TRIED]:
            verdict = target.verdicts[cell.id]
            result, number, witness = verdict.result, verdict.number, verdict.witness
            if witness:
                family, trial, theirs = witness
                with controls.executor(family, trial) as control:
                    text = _of_cell(control, trial, theirs.ending, theirs.number)
            else:
                text = target.address and _of_cell(executor, cell, result.kind, number)
            if text:
                ranks = cell.ranks or (None if witness else target.profile.ranks)
                text = on_ranks(text, ranks, executor.settings.device) if ranks else text
                break
        else:
            cell = self.cells[0]
            text = executor.call("rerun_script", cell, timeout=_WRITING_SECONDS)
        target.scripts[cell.id] = text
        return iter(())


def _of_cell(executor: Executor, cell: Cell, kind: str | None, number: int) -> str | None:
    """A plain torch script that has been seen to fail as the cell does."""
    limit = cell.time_limit(executor.settings, executor.profile)
    executor = executor.for_cell(cell)
    if cell.ranks or cell.conduct.is_scenario:
        return None if cell.source else _copied_whole(executor, cell, kind)
    if not executor.is_isolated and (kind in STOPS or cell.can_crash_torch):
        return None
    with contextlib.suppress(*NO_ANSWER):
        if kind not in STOPS:
            return executor.call("script", cell, number, timeout=5 * limit + _WRITING_SECONDS)
        with tempfile.TemporaryDirectory(prefix="lab-") as folder:
            kept = Path(folder, "drafts")
            kept.touch()
            with contextlib.suppress(Died, TimedOut):
                executor.call("draft", cell, str(kept), timeout=limit)
            return _stopping(executor, json.loads(kept.read_text() or "[]"), limit, kind)
    return None


def _copied_whole(group: Executor, cell: Cell, kind: str | None) -> str | None:
    limit = cell.time_limit(group.settings, group.profile)
    with contextlib.suppress(*NO_ANSWER):
        if not (text := group.call("whole_script", cell, timeout=limit)):
            return None
        try:
            seen = group.call("outcome_of", text, timeout=limit)
        except (Died, TimedOut) as stop:
            if stopped(stop).ending == kind:
                return _with_deadline(text, limit) if kind == "timeout" else text
            return None
        due = "AssertionError" if kind == "wrong" else group.run(cell).symptom.exception
        return text if seen.failed and seen.message == due else None
    return None


def of_program(executor: Executor, program: Program, outcome: Outcome) -> str:
    stops = outcome.ending in STOPS
    drafts = executor.call("fuzz", "drafts", program, stops, timeout=_WRITING_SECONDS)
    limit = executor.settings.timeout
    return (stops and _stopping(executor, drafts, limit, outcome.ending)) or drafts[-1]


def _stopping(executor: Executor, drafts: list[str], limit: float, kind: str | None) -> str | None:
    """The first of the scripts that stops a worker in this way."""
    for draft in dict.fromkeys(drafts):
        try:
            executor.call("outcome_of", draft, timeout=limit)
        except (Died, TimedOut) as stop:
            if stopped(stop).ending == kind:
                return _with_deadline(draft, limit) if kind == "timeout" else draft
    return None


def _with_deadline(script: str, seconds: float) -> str:
    watchdog = f"faulthandler.dump_traceback_later({seconds:g}, exit=True)  # it hangs"
    definitions, _, steps = script.rpartition("\n\n\n")
    return f"import faulthandler\n{definitions}\n\n\n{watchdog}\n{steps}"


def saved(report: Report, plan: Plan, directory: Path) -> Report:
    """The report, with each cell of a finding naming that finding's script."""
    paths: dict[Result, str] = {}
    sources = [cell.source for cell in plan.cells if isinstance(cell.source, Address)]
    roots = {source.module: source.root for source in sources if source.root}
    for target in plan.targets:
        for finding in _scripted((r for r in report.results if r.subject == target.name), target):
            source = next((result for result in finding if result.id in target.scripts), None)
            if source and target.profile:
                text = importing(target.scripts[source.id], roots | target.profile.roots, directory)
                text = _with_its_specimen(text, target.address, directory)
                path = directory / _file_name(source)
                access.write(path, _header(source, report) + text, "script")
                paths |= dict.fromkeys(finding, str(path))
    results = [dataclasses.replace(r, repro=paths[r]) if r in paths else r for r in report.results]
    return dataclasses.replace(report, results=tuple(results))


def _with_its_specimen(script: str, address: Address | None, directory: Path) -> str:
    """The copy of a live object goes beside the scripts that load it."""
    if not (address and address.saved and repr(address.saved) in script):
        return script
    name = Path(shutil.copy(address.saved, directory)).name
    return script.replace(f"Path({address.saved!r})", f"Path(__file__).with_name({name!r})")


def importing(script: str, roots: Mapping[str, str], directory: Path | None = None) -> str:
    """The script, able to import the modules that Python does not find by itself."""
    tops = {module.partition(".")[0]: root for module, root in roots.items()}
    needed = {root for top, root in tops.items() if top in script and not _is_found(top, root)}
    if not needed:
        return script
    places = [repr(root) for root in sorted(needed)]
    if directory:
        relative = (Path(os.path.relpath(root, directory.resolve())) for root in sorted(needed))
        places = [f"str(Path(__file__).resolve().parent / {r.as_posix()!r})" for r in relative]
    head = "import sys\n" + "from pathlib import Path\n" * bool(directory)
    inserts = "".join(f"sys.path.insert(0, {place})\n" for place in places)
    rest = re.sub(r"(?m)^import sys\n", "", script, count=1)
    return f"{head}\n{inserts}\n{rest.lstrip()}"


def _is_found(module: str, root: str) -> bool:
    """Whether a new interpreter finds the module there, from whichever directory it starts in."""
    ask = "import importlib.util as u, sys; print(u.find_spec(sys.argv[1]).origin)"
    with tempfile.TemporaryDirectory() as elsewhere:
        done = subprocess.run(
            [sys.executable, "-c", ask, module], cwd=elsewhere, capture_output=True, text=True
        )
    return not done.returncode and Path(done.stdout.strip()).resolve().is_relative_to(root)


def _file_name(result: Result) -> str:
    """With hyphens, so that it shadows no module; with a hash, since names differ in case alone."""
    digest = hashlib.sha256(f"{result.subject} {result.id}".encode(errors="replace")).hexdigest()
    words = re.findall(r"[A-Za-z0-9_]+", f"{result.subject[:40]} {result.id.partition('[')[0]}")
    return f"{result.status}-{'-'.join(words)[:_NAME_LENGTH]}-{digest[:6]}.py"


def _header(result: Result, report: Report) -> str:
    whose = "Caused by torch: a minimal subclass fails too." if result.status == "upstream" else ""
    versions = f"torch {report.environment['torch']}, Python {report.environment['python']}"
    paragraphs = [f"Expected: {result.rule}", f"Seen with {versions}: {result.message}", whose]
    paragraphs.append(f"Found by subclass-lab in {result.subject}, {result.id}")
    wrap = textwrap.TextWrapper(98, break_on_hyphens=False).wrap
    lines = [line for text in paragraphs for line in wrap(printable(" ".join(text.split())))]
    # Python would take "coding: x" in the first two lines for the file's encoding.
    return "".join(f"# {re.sub('coding(?=[:=])', 'coding ', line)}\n" for line in lines) + "\n"
