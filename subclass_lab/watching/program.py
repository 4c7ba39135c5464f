"""Run a script as Python would, under a watch."""

import contextlib
import os
import runpy
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import TracebackType

from subclass_lab._torch import handlers
from subclass_lab.results import LabError
from subclass_lab.watching.session import Watch

_IN_BETWEEN = ("runpy", f"{__package__}.", handlers.__name__)


def label_of_this_rank() -> str:
    """Empty unless torchrun has started several."""
    rank = os.environ.get("RANK", "")
    return f"rank{rank}" if rank.isdecimal() and os.environ.get("WORLD_SIZE", "1") != "1" else ""


def for_this_rank(path: Path) -> Path:
    label = label_of_this_rank()
    return path.with_name(f"{path.stem}.{label}{path.suffix}") if label else path


def require_a_script(script: Path) -> None:
    if not script.is_file():
        raise LabError(f"there is no script {script}")


def run(script: Path, arguments: Sequence[str], watch: Watch, finish: Callable[[bool], int]) -> int:
    """The exit status: the script's if it fails, and else that of ``finish(is_complete)``."""
    sys.argv[:] = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    parent = os.getpid()

    def end_by(number: int, frame: object = None) -> None:
        with contextlib.suppress(Exception):  # the signal must be passed on, whatever happens
            if os.getpid() == parent:
                finish(False)
            sys.stdout.flush()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    signal.signal(signal.SIGTERM, end_by)  # as torchrun ends the other ranks when one fails
    try:
        with watch:
            runpy.run_path(str(script.absolute()), run_name="__main__")
    except SystemExit as stop:
        if stop.code not in (None, 0):
            finish(False)
            raise
    except BaseException as error:
        error.__traceback__ = _without_the_lab(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        if isinstance(error, KeyboardInterrupt):
            end_by(signal.SIGINT)
        finish(False)
        return 1
    return finish(True)


def _without_the_lab(entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry:
        if not entry.tb_frame.f_globals.get("__name__", "").startswith(_IN_BETWEEN):
            kept.append(entry)
        entry = entry.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    return kept[0] if kept else None
