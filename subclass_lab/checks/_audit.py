"""Trace a wrong result back to the first ATen operator that goes wrong.

One lost ``add_`` spoils a hundred composite operators and gradients. This makes them one finding.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.checks._subject import Subject
from subclass_lab.checks._twins import LOST_WRITE, difference, takes_writes, twin_of, write_was_lost


class Culprit(NamedTuple):
    operator: str
    symptom: str
    cause: str


class _Found(BaseException):
    """Stops the check, past any ``except Exception``."""


class _Auditor(dispatch.Recorder):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self._subject = subject
        self.culprit: Culprit | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, reference = kwargs or {}, None
        tensors = dispatch.tensors_in((args, kwargs))
        if _is_comparable(func) and any(isinstance(t, self._subject.cls) for t in tensors):
            with contextlib.suppress(Exception):
                before = {id(tensor): twin_of(self._subject, tensor) for tensor in tensors}
                after = {key: twin.clone() for key, twin in before.items()}
                plain = dispatch.tree_map_only(Tensor, lambda t: after[id(t)], (args, kwargs))
                reference = before, after, func(*plain[0], **plain[1])
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if reference and not self.culprit:
            with contextlib.suppress(Exception):
                written = dispatch.written_arguments(func, args, kwargs)
                self.culprit = self._judge(func, written, result, *reference)
            if self.culprit:
                raise _Found
        return result

    def _judge(
        self,
        func: Any,
        written: list[Tensor],
        result: Any,
        before: dict[int, Tensor],
        after: dict[int, Tensor],
        expected: Any,
    ) -> Culprit | None:
        subject, name = self._subject, func.overloadpacket.__name__.rstrip("_")
        for tensor in written:
            old, wanted = before[id(tensor)], after[id(tensor)]
            if tensor.shape != wanted.shape:
                return Culprit(str(func), "leaves the outer shape as it was", "in-place view")
            if write_was_lost(subject, old, subject.read(tensor), wanted):
                cause = f"wrong {name}" if takes_writes(subject) else LOST_WRITE
                return Culprit(str(func), "loses its write", cause)
            if difference(subject, tensor, wanted):
                cause = f"wrong {name}" if isinstance(tensor, subject.cls) else "writes into plain"
                return Culprit(str(func), "writes a wrong value", cause)
        if written or not difference(subject, result, expected):
            return None
        shapes = [[t.shape for t in dispatch.tensors_in(tree)] for tree in (result, expected)]
        if shapes[0] != shapes[1]:  # a fault of the wrapping, which every operator shares
            return Culprit(str(func), "returns a wrong shape", "wrong shape")
        return Culprit(str(func), "returns a wrong result", f"wrong {name}")


def _is_comparable(func: Any) -> bool:
    name = func.overloadpacket.__name__
    depends_on_memory = "empty" in name or "strided" in name
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return not (depends_on_memory or is_random or dispatch.is_query(func))


def first_faulty_operator(subject: Subject, run_check: Callable[[], object]) -> Culprit | None:
    """Run a failing check again, comparing each operator on instances with its dense twin."""
    auditor = _Auditor(subject)
    with contextlib.suppress(Exception, _Found), auditor:
        subject.require_dense_twin()
        run_check()
    return auditor.culprit
