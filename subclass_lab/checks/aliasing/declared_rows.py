"""What a format on ``EncodedTensor`` declares, and the base then takes on trust."""

import contextlib

from torch import Tensor

from subclass_lab._script_forms import InScripts
from subclass_lab.bases import EncodedTensor
from subclass_lab.bases._encoded.rows import layout_of
from subclass_lab.cell.signals import Skip, expect_none
from subclass_lab.oracle.programs import error_in, run
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import check

# Rows may depend on each other only for some values: through a table of outliers, or their order.
_UNEVEN = (
    "p",
    "p[0].view(-1)[1:2] = 1000",
    "p[-1].view(-1)[-1:] = -1000",
    "p.view(len(p), -1).mul_(torch.arange(1, len(p) + 1, device=p.device)[:, None])",
    "p.view(len(p), -1).mul_(torch.arange(len(p), 0, -1, device=p.device)[:, None])",
    "p[1:2] = 0",
    "p[1:] = p[0]",
    "p.mul_(p.abs() > p.abs().max() / 2)",
)
_TALLER = 32  # times, so that an outlier stands out and tiles are more than one


@InScripts.LEFT_OUT
def _shapes_with_a_layout(subject: Subject) -> list[tuple[int, ...]]:
    if not (issubclass(subject.cls, EncodedTensor) and subject.make().independent_rows):
        raise Skip("it does not declare independent_rows")
    if not subject.is_live:
        subject.require_a_factory()
    rows, *rest = subject.recipe.shape or (1,)
    found = []
    for shape in (subject.recipe.shape, (_TALLER * rows, *rest), *(subject.info.shapes or ())):
        with contextlib.suppress(Skip):
            layout = layout_of(subject.wrap(subject.plain(tuple(shape))))
            found += [tuple(shape)] if layout and layout.total > layout.height else []
    if not found:
        raise Skip("its parts do not divide by rows at these shapes, so all rows are decoded")
    return list(dict.fromkeys(found))


@InScripts.LEFT_OUT
def _takes(subject: Subject, dense: Tensor) -> bool:
    with contextlib.suppress(Skip):
        subject.wrap(dense.clone())
        return True
    return False


def _expect_rows_of_the_whole(subject: Subject, x: Tensor, what: str) -> None:
    whole = subject.read(x)
    for row in (0, 1, len(whole) // 2, len(whole) - 1):
        said = f"x[{row}] by itself, against that row of all of x, {what}"
        expect_none(error_in(f"x[{row}] + 0", {"x": x}), said, Fault.ROWS_DEPEND)
        expect_close(subject.read(x[row]), whole[row], said, Fault.ROWS_DEPEND)


@check(has_control=False)
def declared_rows_are_independent(subject: Subject) -> None:
    """With ``independent_rows``, a row decoded by itself is that row of the whole, for any values.

    Why: ``EncodedTensor`` then reads and writes some rows without looking at the others.
    Fix: remove the declaration, or give it the height of a tile, or list ``shared_parts``.
    """
    for shape in _shapes_with_a_layout(subject):
        for program in _UNEVEN:
            dense = subject.plain(shape)
            run(program, {"p": dense})
            if _takes(subject, dense):
                x = subject.wrap(dense)
                _expect_rows_of_the_whole(subject, x, f"built from p after `{program}`")
                if not error_in("x[-1] = x[0] * 2", {"x": x}):
                    _expect_rows_of_the_whole(subject, x, "after a write to its last row")
