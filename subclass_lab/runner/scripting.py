"""In the process that hosts a subject: turn a failing cell into the text of a script."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from subclass_lab._torch import compiler
from subclass_lab.checks._signals import Violation
from subclass_lab.checks._subject import Subject
from subclass_lab.repro import writer
from subclass_lab.repro.subject_code import Origin
from subclass_lab.runner import targets
from subclass_lab.runner.cells import Address


class Scripter:
    def __init__(
        self,
        subject: Subject,
        address: Address | None,
        given: Any,
        clean_slate: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self._subject, self._address, self._clean_slate = subject, address, clean_slate
        self._given = given

    @property
    def origin(self) -> Origin:
        if self._address is None:
            return Origin("SUBJECT", "", "SUBJECT", {"SUBJECT": self._given})
        return Origin(*targets.import_code(self._address), {})

    def script(self, function: Callable[..., None], arguments: dict[str, Any]) -> str | None:
        """A script that has been seen to fail as ``function`` does."""
        job = self._job(function, arguments)
        try:
            with job.clean_slate():
                function(self._subject, **arguments)
        except Violation as violation:
            text = writer.script_for(job, True, violation.cause)
        except Exception:
            text = writer.script_for(job, False)
        else:
            return None
        return text and self.importable(text)

    def draft(self, function: Callable[..., None], arguments: dict[str, Any], path: str) -> None:
        """For a cell that will not return: keep at ``path`` the scripts for the step under way."""

        def keep(texts: list[str]) -> None:
            Path(path).write_text(json.dumps(list(map(self.importable, texts))))

        writer.keep_drafts(self._job(function, arguments), keep)

    def _job(self, function: Callable[..., None], arguments: dict[str, Any]) -> writer.Job:
        compiles = function.__module__.endswith(".compile")

        @contextlib.contextmanager
        def clean_slate() -> Iterator[None]:
            fresh = compiler.fresh_compiler if compiles else contextlib.nullcontext
            with self._clean_slate(), fresh():
                yield

        return writer.Job(self._subject, self.origin, function, arguments, clean_slate)

    def importable(self, text: str) -> str:
        """So that the script finds the user's code from any directory."""
        if self._address is None:
            return text
        homes = self._address.module, self._subject.cls.__module__
        roots = dict.fromkeys(filter(None, map(targets.root_of, homes)))
        if not roots:
            return text
        inserts = "".join(f"sys.path.insert(0, {root!r})\n" for root in roots)
        rest = text.replace("import sys\n", "", 1) if "\nimport sys\n" in f"\n{text}" else text
        return f"import sys\n\n{inserts}\n{rest.lstrip()}"
