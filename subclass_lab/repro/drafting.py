"""In the process that hosts a subject: turn a failing cell into the text of a script."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from subclass_lab._torch import compiler
from subclass_lab.cell.signals import Signal
from subclass_lab.driving.attempts import announcing
from subclass_lab.repro import driven, writer
from subclass_lab.repro.subject_code import Origin
from subclass_lab.subject import targets
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.address import Address, import_statement
from subclass_lab.vocabulary.areas import Conduct


def origin_of(address: Address | None, given: Any) -> Origin:
    if address is None:
        return Origin("SUBJECT", "", "SUBJECT", {"SUBJECT": given})
    return Origin(*targets.import_code(address), {})


@dataclass
class Scripter:
    subject: Subject
    origin: Origin
    clean_slate: Callable[[], contextlib.AbstractContextManager[Any]]
    conduct: Conduct

    def script(self, call: functools.partial[Any], number: int) -> str | None:
        """A script that has been seen to fail as ``call`` does, in the problem of that number."""
        if made_up := call.keywords.get("calls"):
            with contextlib.suppress(Exception, Signal), self.clean_slate():  # a rerun script, then
                return driven.script_for(self.subject, self.origin, made_up[number])
            return None
        run = self._failing_run(call)
        try:
            with run.clean_slate():
                call()
        except (Exception, Signal) as error:
            with contextlib.suppress(Exception, Signal):  # it then gets a rerun script
                return writer.script_for(run, error)
        return None

    def draft(self, call: functools.partial[Any], path: str) -> None:
        """For a cell that will not return: keep at ``path`` the scripts for the step under way."""

        def keep(texts: list[str]) -> None:
            Path(path).write_text(json.dumps(texts))

        if "calls" in inspect.signature(call.func).parameters:
            draft = functools.partial(driven.draft_for, self.subject, self.origin)
            with self.clean_slate(), announcing(lambda one: keep([draft(one)])):
                call()
        else:
            writer.keep_drafts(self._failing_run(call), keep)

    def _failing_run(self, call: functools.partial[Any]) -> writer.FailingRun:
        @contextlib.contextmanager
        def clean_slate() -> Iterator[None]:
            fresh = compiler.fresh_compiler if self.conduct.compiles else contextlib.nullcontext
            with self.clean_slate(), fresh():
                yield

        return writer.FailingRun(self.subject, self.origin, call.func, call.keywords, clean_slate)


def rerun_script(origin: Origin, cell_id: str, own_check: Any, options: dict[str, Any]) -> str:
    """For a cell that no plain torch script could be written for."""
    lines = [origin.statement or "SUBJECT = ...  # it has no import address; put it here"]
    arguments = [
        origin.expression,
        *(f"{k}={v!r}" for k, v in ({"only": cell_id} | options).items()),
    ]
    if own_check:
        module = own_check.__module__
        is_found = module != "__main__" and "<locals>" not in own_check.__qualname__
        placeholder = f"{own_check.__name__} = ...  # it has no import address; put it here"
        lines.append(import_statement(module, own_check.__name__) if is_found else placeholder)
        arguments.append(f"checks={own_check.__name__}")
    return "\n".join(["from subclass_lab import check_subclass", *lines, ""]) + (
        f"\nreport = check_subclass({', '.join(arguments)})\n"
        'assert report.results[0].status == "pass", f"\\n{report}"\n'
    )
