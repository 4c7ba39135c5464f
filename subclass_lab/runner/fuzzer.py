"""In the process that hosts a subject: search, replay and write out programs."""

from pathlib import Path

from hypothesis.configuration import set_hypothesis_home_dir

from subclass_lab.checks._signals import Skip, summarize
from subclass_lab.checks._subject import Subject
from subclass_lab.fuzz import machine, script
from subclass_lab.fuzz.program import Divergence, Program, Tally
from subclass_lab.runner.scripting import Scripter

_UNSEEN = "# Alone, this script did not fail; the search, which shares one process, did.\n"


class Fuzzer:
    def __init__(
        self, subject: Subject, clean_slate: machine.CleanSlate, scripter: Scripter
    ) -> None:
        self._subject, self._clean_slate, self._scripter = subject, clean_slate, scripter

    def obstacle(self) -> str | None:
        """Why the subject cannot be compared with plain tensors."""
        try:
            with self._clean_slate():
                self._subject.require_dense_twin()
        except Skip as reason:
            return str(reason)
        return None

    def search(self, seed: str, seconds: float, journal: str) -> tuple[Tally, list[Divergence]]:
        with open(journal, "w", encoding="utf-8") as file:
            # Hypothesis keeps caches, which do not belong in the user's directory.
            set_hypothesis_home_dir(Path(journal).parent)
            try:
                search = machine.Search(self._subject, self._clean_slate, file)
                search.run(seed, seconds)
            finally:
                set_hypothesis_home_dir(None)
        return search.tally, search.divergences

    def replay(self, program: Program) -> Divergence | None:
        with self._clean_slate():
            found = machine.replay(self._subject, program)
        return found and Divergence(found[0], found[1].aspect, str(found[1]))

    def drafts(self, program: Program, stops: bool) -> list[str]:
        """Scripts for a program. Unless it stops the process, one that has been seen to fail."""
        scripter = self._scripter
        with self._clean_slate():
            found = None if stops else machine.replay(self._subject, program)
            texts = list(script.drafts(self._subject, scripter.origin, program, found and found[1]))
        if not stops:
            texts = [
                next(
                    (text for text in texts if self._fails(text, str(found and found[1]))),
                    texts[0] + _UNSEEN,
                )
            ]
        return list(map(scripter.importable, texts))

    def _fails(self, text: str, seen: str) -> bool:
        with self._clean_slate():
            try:
                exec(text, dict(self._scripter.origin.given))
            except Exception as error:
                return isinstance(error, AssertionError) or summarize(error)[:40] in seen
        return False
