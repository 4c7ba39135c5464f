"""Memory and Python work that are out of all proportion. Nothing here is timed."""

import sys
from typing import Any

import torch

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import Skip, expect
from subclass_lab.oracle.programs import supported
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.labels import with_an_entry_for_each_row
from subclass_lab.vocabulary.checks import check

_MORE_ROWS = 64
_LEAST_WASTE = 1024  # bytes; below that it may be alignment


def _with_more_rows(subject: Subject) -> Any:
    rows, *rest = subject.recipe.shape or (1,)
    return subject.make_shaped((rows + _MORE_ROWS * rows, *rest))


@check(level="advisory")
def stores_no_idle_bytes(subject: Subject) -> None:
    """A new instance uses the memory that it holds, and keeps byte-sized codes in bytes.

    Why: the values are right, and the model or its checkpoint is twice as large as promised.
    Fix: clone a slice before you keep it, and cast codes to the smallest dtype that holds them.
    """
    x = _with_more_rows(subject)
    parts = snapshot.tensors_with_memory(x, subject.info.ignore)
    if not parts:
        raise Skip("it holds no memory")
    for path, part in parts.items():
        memory = part.untyped_storage()
        sharing = [p for p in parts.values() if p.untyped_storage().data_ptr() == memory.data_ptr()]
        used = sum(p.numel() * p.element_size() for p in sharing)
        message = f"x{path} uses {used} bytes of a storage of {memory.nbytes()}"
        expect(memory.nbytes() < max(2 * used, used + _LEAST_WASTE), message)
        is_wide = part.dtype in (torch.int16, torch.int32, torch.int64)
        if subject.is_lossy and is_wide and part.shape == x.shape:
            span = int(part.max()) - int(part.min())
            expect(span > 255, f"x{path} is {part.dtype}, though its codes fit in a byte")


@InScripts.COPIED
def _lines_run(program: str, x: Any) -> int:
    """The fewest of three runs: any one may fill a cache, or meet a garbage collection."""
    runs: list[list[str]] = []
    previous = sys.gettrace()
    variables = {"x": x, "p": torch.zeros(x.shape, dtype=x.dtype, device=x.device)}

    def note(frame: Any, event: str, argument: Any) -> Any:
        runs[-1].append(event)
        return note

    for _ in range(3):
        runs.append([])
        sys.settrace(note)
        try:
            exec(program, variables)
        finally:
            sys.settrace(previous)
    return min(map(len, runs))


@check(level="advisory")
def loops_over_no_rows(subject: Subject) -> None:
    """The Python that a copy or a sum runs does not grow with the number of rows.

    Why: a loop over rows is right, passes every small test, and takes minutes to load a model.
    Fix: work on all rows with one operator.
    """
    if with_an_entry_for_each_row(subject) or subject.is_ragged:
        raise Skip("it has something to do for each row")
    for program in supported(subject, ("x.copy_(p)", "x.copy_(x.clone())", "x + p", "x.sum(0)")):
        few, many = subject.make(), _with_more_rows(subject)
        rows, more = len(many) - len(few), _lines_run(program, many) - _lines_run(program, few)
        expect(more < rows, f"with {rows} more rows, `{program}` runs {more} more lines of Python")
