"""What must hold of a call that has no dense twin. A law is a few lines, which are also its script.

They may use ``operands()`` for new operands, ``other()`` for an instance with other values,
``call``, ``seen`` and ``assert_alike``.
"""

import copy
import functools
import inspect
import pickle
import random
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab.cell.folder import in_an_empty_folder
from subclass_lab.cell.signals import Skip, may_refuse, record
from subclass_lab.driving.attempts import NAMES, instance_of, operands_of, perform
from subclass_lab.oracle.own_results import assert_alike, parts_of_a_result
from subclass_lab.oracle.state import is_a_faithful_copy, lost_metadata
from subclass_lab.subject.inference import READER_NAMES, identical
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.invariants import inconsistency_of, is_met
from subclass_lab.subject.traits import trait
from subclass_lab.subject.transports import flattened_and_rebuilt
from subclass_lab.vocabulary.causes import TYPE_LOST, Cause, Fault
from subclass_lab.vocabulary.driven import DrivenCall, Law, Member

RUNS = Law("", "seen(call(*operands()))", may_refuse=True)
_CALLING = "x, *rest = operands()\ngot = call(x, *rest)\n"
_COPIES = {
    "a deep copy": "copy.deepcopy(x)",
    "a clone": "x.clone()",
    "an unpickled copy": "pickle.loads(pickle.dumps(x))",
    "a flattened and rebuilt copy": "flattened_and_rebuilt(x)",
}
_MODES = {"torch.no_grad()": "", "default_dtype(torch.float64)": ", any_dtype=True"}
_AUTOCAST = ", off=0.1, any_dtype=True"  # bfloat16 has 8 bits
_CUT_BY_NAME = {"detach", "detached", "data", "raw", "numpy", "array", "copy", "item"}
# Not so a mask, which has no gradient, nor a plain copy, which may be there to cut the graph.
_DEPENDS_SMOOTHLY = """
    given = operands()
    [before], [operand] = seen(call(*given)), seen(given[{0}])
    assert before.shape != operand.shape or not torch.equal(before, operand)
    with torch.no_grad():
        given[{0}].mul_(1.001).add_(0.0001)
    [after] = seen(call(*given))
    assert (after != before).sum() > before.count_nonzero() / 4
    assert (after - before).norm() < before.norm() / 10
"""
HELPERS = {"copy": copy, "pickle": pickle, "flattened_and_rebuilt": flattened_and_rebuilt}


def obey(subject: Subject, call: DrivenCall, law: Law) -> None:
    """Raises if it is broken."""
    judge = subject.configured(call.configuration)
    variables = NAMES | HELPERS
    variables["operands"] = functools.partial(operands_of, subject, call)
    variables["other"] = functools.partial(
        instance_of, subject, call.members[0]._replace(variant=1)
    )
    variables["call"] = lambda *operands: perform(call, list(operands), subject)
    variables["seen"] = functools.partial(parts_of_a_result, read=judge.read)
    variables["assert_alike"] = assert_alike
    variables["invariant"] = lambda x: subject.invariant and is_met(subject.invariant(x), x)
    # Or a sparse result with a stale size would be written out past the end of its memory.
    with torch.sparse.check_sparse_tensor_invariants(), in_an_empty_folder():
        exec(compile(law.body, __file__, "exec"), variables)


def _law(claim: str, body: str, cause: Cause | None = None, may_refuse: bool = False) -> Law:
    return Law(claim, textwrap.dedent(body).strip(), cause, may_refuse)


def holds(subject: Subject, call: DrivenCall, body: str) -> bool:
    with may_refuse():
        obey(subject, call, _law("", body))
        return True
    return False


def laws_for(subject: Subject, call: DrivenCall) -> Iterator[Law]:
    """Those whose premise is met, for a call that works."""
    operands, generators = operands_of(subject, call), _other_generators()
    result, name = perform(call, operands, subject), call.handler
    is_random = _other_generators() != generators
    # It gives nothing, or the instance itself: such a method is there to change it.
    is_a_command = (
        result is None or result is operands[0] or (name.endswith("_") and "__" not in name)
    )
    # The lab's own number may be no size or index that the instance can have.
    has_numbers = re.search(r"[(, ]-?\d", call.code)
    for code, instance in () if has_numbers else (("got", result), ("x", operands[0])):
        if inconsistency_of(subject.configured(call.configuration), instance):
            body = f"{_CALLING}assert invariant({code})"
            yield _law("must leave a consistent instance", body, Cause(Fault.INCONSISTENT, name))
    if not is_a_command:
        yield _law(
            "must leave its operands alone",
            "given = operands()\nbefore = seen(given)\ncall(*given)\n"
            "assert_alike(seen(given), before, 0)",
        )
    if is_random:
        _leave_out(call, "every other rule", "it draws from Python's or NumPy's generator")
        return
    if not is_a_command:
        yield from _of_its_result(subject, call, operands, result)
        yield from _when_it_is_set(subject, call, result)
    seeing = "seen([call(x, *rest), x])" if is_a_command else "seen(call(x, *rest))"
    usual = f"x, *rest = operands()\nexpected = {seeing}\n"
    if not holds(subject, call, f"{usual}x, *rest = operands()\nassert_alike({seeing}, expected)"):
        _leave_out(call, "modes, copies, writes and rows", "equal instances give other results")
        return
    yield from _in_every_mode(subject, usual, seeing)
    if is_a_command or not holds(subject, call, f"{usual}assert_alike({seeing}, expected)"):
        _leave_out(call, "copies, writes and rows", "it changes the instance, or its next result")
        return
    yield from _on_copies(subject, call, usual)
    yield from _after_a_write(subject, call)
    yield from _row_by_row(subject, call, operands, result)


def _leave_out(call: DrivenCall, rules: str, why: str) -> None:
    record(f"{call.code}: {rules}", Skip(why))


def _other_generators() -> bytes:
    """Only torch's is seeded for each call."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _in_every_mode(subject: Subject, usual: str, seeing: str) -> Iterator[Law]:
    modes = _MODES | {"torch.inference_mode()": ""}
    if subject.device.type in ("cpu", "cuda"):
        modes[f"torch.autocast({subject.device.type!r}, torch.bfloat16)"] = _AUTOCAST
    for mode, allowed in modes.items():
        # Torch takes no view of most wrappers in inference mode, unless they were made in it.
        inside = ["x, *rest = operands()"] * ("inference" in mode) + [f"got = {seeing}"]
        block = f"with {mode}:\n" + textwrap.indent("\n".join(inside), "    ")
        body = f"{usual}x, *rest = operands()\n{block}\nassert_alike(got, expected{allowed})"
        law = _law(f"must give the same under {mode}", body, may_refuse=True)
        yield law._replace(is_rare="default_dtype" in mode)


@trait
def _faithful_copies(subject: Subject) -> dict[str, str]:
    """What the others lose is the finding of the checks of copies."""
    found = {}
    for name, code in _COPIES.items():
        with may_refuse():
            x = subject.make()
            if is_a_faithful_copy(subject, subject.snapshot(x), eval(code, HELPERS | {"x": x})):
                found[name] = code
    return found


def _on_copies(subject: Subject, call: DrivenCall, usual: str) -> Iterator[Law]:
    for name, code in _faithful_copies(subject.configured(call.configuration)).items():
        if holds(subject, call, f"{usual}seen({code})"):
            body = f"{usual}assert_alike(seen(call({code}, *rest)), expected)"
            yield _law(
                f"must give the same on {name}", body, Cause(Fault.COPY_BEHAVES_OTHERWISE, name)
            )


def _after_a_write(subject: Subject, call: DrivenCall) -> Iterator[Law]:
    cold = """
        unused, *rest = operands()
        with torch.no_grad():
            unused.copy_(other())
        expected = seen(call(unused, *rest))"""
    warm = """
        used, *rest = operands()
        call(used, *rest)
        with torch.no_grad():
            used.copy_(other())
        assert_alike(seen(call(used, *rest)), expected)"""
    if holds(subject, call, cold):
        yield _law(
            "must see a `copy_`, also if it was called before", cold + warm, Cause(Fault.STALE)
        )
    else:
        _leave_out(call, "seeing a write", "it raises after `copy_`, or the class takes none")


def _when_it_is_set(subject: Subject, call: DrivenCall, result: Any) -> Iterator[Law]:
    member = inspect.getattr_static(subject.cls, call.handler, None)
    if not (getattr(member, "fset", None) and type(result) is Tensor):
        return
    setting = f"""
        [x], [y] = operands(), operands()
        value = call(x).double() + 1 / 3
        x.{call.handler}, y.{call.handler} = value, value.tolist()"""
    premise = "assert torch.equal(call(x), value) and isinstance(call(y), torch.Tensor)"
    if holds(subject, call, f"{textwrap.dedent(setting)}\n{premise}"):
        body = f"{textwrap.dedent(setting)}\nassert_alike(seen(call(y)), seen(call(x)), 0)"
        yield _law("must keep the digits of a list, as it does those of a tensor", body)


def _of_its_result(
    subject: Subject, call: DrivenCall, operands: list[Any], result: Any
) -> Iterator[Law]:
    if not isinstance(result, Tensor) or call.handler in READER_NAMES:
        return
    judge, x = subject.configured(call.configuration), operands[0]
    start = _CALLING
    with may_refuse():
        is_a_cast = "(torch.float" in call.code and not _is_of_the_class(call)
        is_kept = is_a_cast and type(x.to(result.dtype)) is type(x) and not judge.is_lossy
        if is_kept and identical(judge.read(result), judge.read(x).to(result.dtype)):
            yield _law(
                "must keep the type, as `to` does",
                f"{start}assert type(got) is type(x), type(got)",
                TYPE_LOST,
            )
    with may_refuse():
        if type(result) is type(x) and result.shape == x.shape and not _is_of_the_class(call):
            yield from _keeping_metadata(judge, operands_of(subject, call)[0], result, start)
    yield from _passing_gradients(subject, call, operands, result)


def _is_of_the_class(call: DrivenCall) -> bool:
    return call.code.startswith("type(")


def _keeping_metadata(subject: Subject, x: Tensor, result: Tensor, start: str) -> Iterator[Law]:
    """What even arithmetic keeps does not describe the values, so nothing is to drop it."""
    before, computed = subject.snapshot(x), x + x
    if type(computed) is not type(x):
        return
    changed = {one.path for one in snapshot.diff(before, subject.snapshot(computed))}
    for lost in lost_metadata(subject, before, result):
        if not snapshot.is_under(lost.path, changed) and lost.path[1:].isidentifier():
            name, cause = lost.path[1:], Cause(Fault.OPERATION_DROPS, where=lost.path)
            body = f"{start}assert getattr(got, {name!r}, None) is not None, 'it is gone'"
            yield _law(f"must keep x.{name}, as `x + x` does", body, cause)


def _passing_gradients(
    subject: Subject, call: DrivenCall, operands: list[Any], result: Tensor
) -> Iterator[Law]:
    is_a_method = call.code.endswith(")") or " " in call.code
    is_cut = not _CUT_BY_NAME.isdisjoint(call.handler.split("_")) or _is_of_the_class(call)
    if is_cut or not (is_a_method and result.is_floating_point()) or subject.is_lossy:
        return
    for position, ((name, one), operand) in enumerate(zip(call.operands, operands, strict=True)):
        is_trained = operand.is_floating_point() and (subject.trains or not isinstance(one, Member))
        if is_trained and holds(subject, call, _DEPENDS_SMOOTHLY.format(position)):
            body = f"""
                given = operands()
                given[{position}].requires_grad_()
                got = call(*given)
                assert got.requires_grad, "its result needs no gradient"
                got.to_dense().sum().backward()
                assert given[{position}].grad is not None, "the gradient is None"
            """
            yield _law(f"must pass a gradient to {name}", body, may_refuse=True)


def _row_by_row(
    subject: Subject, call: DrivenCall, operands: list[Any], result: Any
) -> Iterator[Law]:
    """The premise is that two single rows give their rows of the result."""
    if not (isinstance(result, Tensor) and result.dim() and len(result) > 2):
        return
    batched = [n for n, one in enumerate(operands) if one.dim() > 1 and len(one) == len(result)]

    def on(rows: str) -> str:
        picks = "".join(f"given[{n}] = given[{n}][{rows}]\n" for n in batched)
        start = f"given = operands()\nexpected = [seen(call(*given))[0][{rows}]]\n"
        return f"{start}{picks}assert_alike(seen(call(*given)), expected, 0.001)"

    if batched and all(holds(subject, call, on(rows)) for rows in (":1", "-1:", "1:3")):
        yield _law("must give no rows for an empty batch", on(":0"), may_refuse=True)._replace(
            is_rare=True
        )
        yield _law("must give the same rows for a strided batch", on("::2"), may_refuse=True)
