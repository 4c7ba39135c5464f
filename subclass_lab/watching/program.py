"""Run a script as Python would, under a watch."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from subclass_lab._torch import handlers
from subclass_lab.results import LabError
from subclass_lab.watching.quiet import speak_up
from subclass_lab.watching.session import Watch

_IN_BETWEEN = (f"{__package__}.", handlers.__name__)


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
            speak_up()  # it may have come in the middle of a comparison
            if os.getpid() == parent:
                finish(False)
            sys.stdout.flush()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    signal.signal(signal.SIGTERM, end_by)  # as torchrun ends the other ranks when one fails
    try:
        with watch:
            _run_as_main(script.absolute())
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


def _run_as_main(script: Path) -> None:
    """It stays ``__main__``, for the threads and exit handlers that pickle its classes later."""
    loader = SourceFileLoader("__main__", str(script))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=str(script), __loader__=loader, __cached__=None)
    exec(compile(script.read_bytes(), script, "exec", dont_inherit=True), vars(main))


def _without_the_lab(entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry:
        if not entry.tb_frame.f_globals.get("__name__", "").startswith(_IN_BETWEEN):
            kept.append(entry)
        entry = entry.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    return kept[0] if kept else None
