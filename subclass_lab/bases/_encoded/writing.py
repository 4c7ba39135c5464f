"""Running an operator that writes to instances. All of them change, or none."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, operators, shell
from subclass_lab._torch.operators import SchemaFacts
from subclass_lab.bases import _fields
from subclass_lab.bases._encoded import reading, residue, rows
from subclass_lab.bases._encoded.drafts import Draft, Edit, NeedsAllRows

Call = tuple[Any, dict[str, Any]]
_FILLING = ("copy_", "fill_", "zero_", "masked_fill_")


def run(cls: Any, facts: SchemaFacts, call: Call) -> Any:
    result, drafts = None, list[Draft]()
    if facts.name.startswith("_foreach_") and _fields.is_for_each(facts.name, call[0]):
        pending: set[int] = set()
        for one in _fields.by_position(call[0]):
            arrays = {_array_of(x) for x in dispatch.tensors_in(one) if cls._is_kin(x)}
            if arrays & pending:  # it must see what an earlier position has written
                _store(drafts)
                pending.clear()
            drafts += (new := _drafted(cls, facts, (one, call[1]))[1])
            pending |= {_array_of(draft.owner) for draft in new}
    else:
        result, drafts = _drafted(cls, facts, call)
    _store(drafts)
    return result


def _store(drafts: list[Draft]) -> None:
    for draft in drafts:
        draft.store()
    drafts.clear()


def _array_of(x: Any) -> int:
    return id(next(iter(x.parts.values())))


def _drafted(cls: Any, facts: SchemaFacts, call: Call) -> tuple[Any, list[Draft]]:
    written = dispatch.written_arguments(facts.func, *call)
    if len(written) == 1 and (strips := _strips_for(cls, facts, call, written[0])):
        with contextlib.suppress(NeedsAllRows):
            calls = (_narrowed(cls, call, written[0], strip) for strip in strips)
            drafts = [draft for one in calls for draft in _at_once(cls, facts, one, False)[1]]
            return written[0] if facts.is_in_place else None, drafts
    return _at_once(cls, facts, call, True)


def _strips_for(cls: Any, facts: SchemaFacts, call: Call, target: Any) -> list[rows.Strip]:
    """None, unless each element depends only on those at its own position."""
    if not (cls._is_kin(target) and (strips := rows.strips_of(target))):
        return []
    name = facts.name.removeprefix("_foreach_")
    is_pointwise = name in _FILLING or (name.endswith("_") and operators.is_pointwise(name))
    if not is_pointwise or torch.Tag.nondeterministic_seeded in facts.func.tags:
        return []
    is_listed = name != facts.name
    for x in dispatch.tensors_in(call):
        if cls._is_kin(x):
            is_alike = (x.shape, x.stride()) == (target.shape, target.stride())
            is_itself = is_alike and x.storage_offset() == target.storage_offset()
            fits = is_itself or _array_of(x) != _array_of(target)
        else:
            fits = x.layout is torch.strided and not shell.has_dispatch(type(x))
        is_scalars = is_listed and x.dim() and any(x is arg for arg in call[0])
        if not fits or is_scalars or (x.dim() and name == "fill_" and x is not target):
            return []
    return strips


def _narrowed(cls: Any, call: Call, target: Tensor, strip: rows.Strip) -> Call:
    own = reading.part_of(target, strip)

    def narrow(x: Tensor) -> Tensor:
        if x is target:
            return own
        return strip.of(x.expand(target.shape)) if x.dim() else x

    return dispatch.map_tensors(narrow, call)


def _in_one_dtype(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Run a fused optimizer in float32 throughout, if any weight was decoded to it."""
    if not any(weight.dtype is residue.DTYPE for weight in args[0]):
        func(*args, **kwargs)
        return
    wide = dispatch.map_tensors(lambda x: x.to(torch.promote_types(x.dtype, residue.DTYPE)), args)
    func(*wide, **kwargs)
    written = (dispatch.written_arguments(func, one, kwargs) for one in (args, wide))
    for target, value in zip(*written, strict=True):
        if value is not target:
            target.copy_(value)


def _at_once(cls: Any, facts: SchemaFacts, call: Call, may_widen: bool) -> tuple[Any, list[Draft]]:
    func, written = facts.func, dispatch.written_arguments(facts.func, *call)
    arrays: dict[int, list[Any]] = {}  # aliases get windows of one array, as plain views would
    for x in filter(cls._is_kin, dispatch.tensors_in(call)):
        arrays.setdefault(_array_of(x), []).append(x)
    dense: dict[int, Tensor] = {}
    edits: list[tuple[Edit, list[Any]]] = []
    for aliases in arrays.values():
        if targets := [x for x in aliases if any(x is one for one in written)]:
            dtype = residue.working_dtype(targets[0], facts)
            edits.append((edit := Edit(targets[0], reading.rows_for(aliases), dtype), targets))
        dense |= {id(x): edit.window(x) if targets else reading.value_of(x) for x in aliases}

    args, kwargs = dispatch.map_tensors(lambda x: dense.get(id(x), x), call)
    if residue.is_fused_step(facts):
        _in_one_dtype(func, args, kwargs)
        result = None
    else:
        result = operators.finished(func, func(*args, **kwargs))
    if any(dense.get(id(x), x).shape != x.shape for x in written):
        raise NotImplementedError(f"{func} cannot resize a {cls.__name__}")

    def rerun(target: Tensor) -> None:
        """The operands that it has written to are read as they were."""
        aliases = arrays[_array_of(written[0])]
        first = [target] if isinstance(args[0], list | tuple) else target
        others, options = dispatch.map_tensors(
            lambda x: reading.value_of(x) if any(x is a for a in aliases) else dense.get(id(x), x),
            (call[0][1:], call[1]),
        )
        func(first, *others, **options)

    effect, drafts = residue.effect_of(facts, args, kwargs, written), []
    for edit, targets in edits:
        edit.follow(effect, targets, rerun)
        try:
            drafts.append(edit.draft(effect))
        except NeedsAllRows:
            if not may_widen:
                raise
            drafts.append(edit.widened().draft(effect))
    given = {id(dense.get(id(x), x)): x for x in written}
    return dispatch.map_tensors(
        lambda x: given[id(x)] if id(x) in given else cls.wrap_result(x), result
    ), drafts
