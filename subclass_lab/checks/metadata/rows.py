"""Parts of an instance: their type, and metadata that has an entry for each row."""

from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import Skip, expect
from subclass_lab.checks.metadata.carried import KIN
from subclass_lab.oracle.programs import lines, run, supported_results
from subclass_lab.oracle.state import keeps_type
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.labels import with_an_entry_for_each_row
from subclass_lab.vocabulary.causes import TYPE_LOST, Cause, Fault
from subclass_lab.vocabulary.checks import Param, check

_PARTS = lines("""
    x.chunk(2)[1]
    x.split(1)[1]
    x.split(1)[-1]
    x.split([1, len(x) - 1])[1]
    torch.chunk(x, 2)[0]
    x.tensor_split(2)[1]
    x.narrow(0, 1, 1)
""")
_PICKING = {
    "slice": ("x[1:]", "x[::2]", "x[1:][1:]", "x[1:, ...]", "x[:, :1]"),
    "index": (
        "x[torch.arange(len(x), device=x.device) % 2 == 1]",
        "x[torch.tensor([1, 0, 1], device=x.device)]",
        "x[[1, 0, 1]]",
        "x.index_select(0, torch.tensor([1], device=x.device))",
    ),
    "parts": _PARTS,
    "join": ("torch.cat([x, y])", "torch.cat([y[1:], x[:2]])"),
}


@InScripts.COPIED
def _entries(held: Any) -> list[str]:
    return [repr(entry) for entry in (held.tolist() if hasattr(held, "tolist") else held)]


@check(params=(Param("by", _PICKING),), level="optional")
def rows_keep_their_entries(subject: Subject, by: tuple[str, ...]) -> None:
    """Metadata with an entry for each row follows slices, masks and ``cat``, or is dropped.

    Why: a list of names that stays as it was labels the rows that are left with others' names.
    Fix: pick and join the entries as the rows are, or set the attribute to None.
    """
    names = with_an_entry_for_each_row(subject)
    if not names:
        raise Skip("it has no metadata with an entry for each row")
    for program, variables, _, result in supported_results(subject, by):
        x, y = variables["x"], variables.get("y", variables["x"])
        numbers = torch.arange(2 * len(x), device=x.device).view(2, -1, 1)
        picked = run(program, {"x": numbers[0], "y": numbers[1]}).flatten().tolist()
        for name in names:
            held = getattr(result, name, None)
            if held is not None:
                of_x, of_y = getattr(x, name), getattr(y, name)
                entries = _entries(of_x) + _entries(of_y)
                got, due = _entries(held), [entries[row] for row in picked]
                if got != due and isinstance(of_x, torch.Tensor) and of_x.shape == x.shape:
                    due = _entries(run(program, {"x": of_x, "y": of_y}))  # one for each element
                message = (
                    f"`{program}` has the {name} {', '.join(got):.60}, not {', '.join(due):.60}"
                )
                expect(got == due, message, Cause(Fault.ROWS_MISLABELLED, where=f".{name}"))


@check(level="optional")
def parts_stay_instances(subject: Subject) -> None:
    """If a slice is an instance, so are the results of ``chunk``, ``split`` and ``narrow``.

    Why: fused projections are taken apart with them, and then lose their format or metadata.
    Fix: wrap each tensor of a result that is a list or a tuple.
    """
    for _, _, _, result in supported_results(subject, ("x[1:]",)):
        if not isinstance(result, subject.cls):
            raise Skip(f"a slice of it is a {type(result).__name__}")
    for program, _, _, result in supported_results(subject, _PARTS):
        message = f"`x[1:]` keeps the type, but `{program}` is a {type(result).__name__}"
        expect(isinstance(result, subject.cls), message, TYPE_LOST)


_NAMED = lines("""
    x.max(0).values
    x.min(-1).values
    x.sort().values
    x.topk(1).values
    x.aminmax(dim=0).max
    torch.var_mean(x, 0)[1]
""")


@check(level="advisory")
def named_results_keep_the_class(subject: Subject) -> None:
    """If ``amax`` gives an instance, so do the values of ``max``, ``sort`` and their kin.

    Why: they come in a named tuple, which code that wraps one tensor passes over.
    Fix: wrap each member, and rebuild the tuple as its own type, as ``tree_map`` does.
    """
    for _, _, _, result in supported_results(subject, ("x.amax(0)",)):
        if not isinstance(result, subject.cls):
            raise Skip(f"its amax is a {type(result).__name__}")
    for program, _, _, result in supported_results(subject, _NAMED):
        message = f"`x.amax(0)` keeps the type, but `{program}` is a {type(result).__name__}"
        expect(isinstance(result, subject.cls), message, TYPE_LOST)


@check(params=(KIN.only("join", "view", "cast"),), level="advisory")
def results_stay_instances(subject: Subject, family: tuple[str, ...]) -> None:
    """A class whose arithmetic keeps its type keeps it in views, joins and casts too.

    Why: the checks of metadata skip a plain result, and so does the code that relies on it.
    Fix: wrap these results too, or declare ``closed_under_ops=False``.
    """
    if not keeps_type(subject, subject.make()) or subject.is_lossy:
        raise Skip("its operations may return plain tensors")
    kept = {p: isinstance(r, subject.cls) for p, _, _, r in supported_results(subject, family)}
    is_reported = any(kept.values()) and family is not KIN.values["view"]  # by kin-keep-the-type
    for program in kept:
        expect(kept[program] or is_reported, f"`{program}` does not keep the type", TYPE_LOST)
