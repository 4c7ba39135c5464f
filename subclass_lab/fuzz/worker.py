"""In the process that hosts a subject: search, replay and write out programs."""

from pathlib import Path

from hypothesis.configuration import set_hypothesis_home_dir

from subclass_lab.cell.signals import Skip
from subclass_lab.cell.thrown import summarize
from subclass_lab.fuzz import machine, script
from subclass_lab.fuzz.program import Failures, Program, Tally
from subclass_lab.repro.sources import new_namespace
from subclass_lab.repro.subject_code import Origin
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_dense_twin
from subclass_lab.vocabulary.outcomes import Outcome

_UNSEEN = "# This script may pass: the failure depends on what the process has run before.\n"


class Fuzzer:
    def __init__(self, subject: Subject, clean_slate: machine.CleanSlate, origin: Origin) -> None:
        self._subject, self._clean_slate, self._origin = subject, clean_slate, origin

    def obstacle(self) -> str | None:
        """Why the subject cannot be searched."""
        if self._subject.info.ranks:
            return "a search runs in one process, and it has ranks of its own"
        try:
            with self._clean_slate():
                require_dense_twin(self._subject)
        except Skip as reason:
            return str(reason)
        return None

    def search(self, seed: str, seconds: float, journal: str) -> tuple[Tally, Failures]:
        with open(journal, "w", encoding="utf-8") as file:
            # Hypothesis keeps caches, which do not belong in the user's directory.
            set_hypothesis_home_dir(Path(journal).parent)
            try:
                search = machine.Batch(self._subject, self._clean_slate, file)
                search.run(seed, seconds)
            finally:
                set_hypothesis_home_dir(None)
        return search.tally, search.divergences

    def replay(self, program: Program) -> Outcome:
        with self._clean_slate():
            found = machine.replay(self._subject, program)
        return found[1].outcome(found[0]) if found else Outcome("pass")

    def drafts(self, program: Program, stops: bool) -> list[str]:
        """Scripts for a program. Unless it stops the process, one that has been seen to fail."""
        with self._clean_slate():
            found = None if stops else machine.replay(self._subject, program)
            texts = list(script.drafts(self._subject, self._origin, program, found and found[1]))
        if stops:
            return texts
        failing = (text for text in texts if self._fails(text, str(found and found[1])))
        return [next(failing, texts[0] + _UNSEEN)]

    def _fails(self, text: str, seen: str) -> bool:
        with self._clean_slate():
            try:
                namespace = new_namespace()
                namespace.update(self._origin.given)
                exec(text, namespace)
            except (Exception, Skip) as error:
                return isinstance(error, AssertionError) or summarize(error)[:40] in seen
        return False
