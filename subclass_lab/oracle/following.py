"""A lossy class may encode a result, and compute on from there. Let the plain twins do so too.

The run on instances is repeated, noting the value of each operand. The plain run then goes step by
step: an operand must be within one encoding of that value, and is replaced by it. So no error adds
up, and none is excused that a single step would not be allowed.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import Inconclusive, Skip
from subclass_lab.oracle.tolerance import Computation, magnitude
from subclass_lab.oracle.twins import Comparable, Flaw, Operand, difference, differences, twin_of
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.causes import Aspect

_NUMERIC = (Aspect.ELEMENTS, Aspect.NON_FINITE, Aspect.PRECISION, Aspect.VALUE, Aspect.SHAPE)


class _Trail:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._peak = subject, 0.0
        self._steps: deque[tuple[Any, list[Tensor | None]]] = deque()
        self.is_sound, self.has_rounded = True, False
        self.doubt: Skip | None = None

    def record(self, func: Any, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
        subject, operands = self._subject, dispatch.tensors_in((args, kwargs))
        values = [subject.read(t) if isinstance(t, subject.cls) else None for t in operands]
        self._steps.append((func, values))
        return run(args, kwargs)

    def follow(self, func: Any, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
        operands = dispatch.tensors_in((args, kwargs))
        for twin, value in zip(operands, self._next(func, operands), strict=False):
            if value is not None and not _is_unwritten(twin):
                self._adopt(twin, value)
        return run(args, kwargs)

    def _next(self, func: Any, operands: list[Tensor]) -> list[Tensor | None]:
        """The two runs may take other paths here and there; what has no match is not followed."""
        for index, (recorded, values) in enumerate(self._steps):
            if recorded == func and len(values) == len(operands):
                pairs = zip(values, operands, strict=True)
                if all(v is None or (v.shape, v.dtype) == (t.shape, t.dtype) for v, t in pairs):
                    for _ in range(index + 1):
                        self._steps.popleft()
                    return values
        return []

    def _adopt(self, twin: Tensor, value: Tensor) -> None:
        due = self._subject.read(twin)
        self._peak = max(self._peak, magnitude(due))
        if identical(value, due):
            return
        self.has_rounded = True
        try:
            computation = Computation(peak=self._peak, encodings=1)
            self.is_sound &= not difference(self._subject, value, due, computation)
        except Skip as doubt:
            self.doubt = doubt
        window = tuple(slice(0, 1) if step == 0 else slice(None) for step in twin.stride())
        with torch.inference_mode(twin.is_inference()):
            twin.data[window].copy_(value[window])  # an expanded tensor takes one copy


def _is_unwritten(twin: Tensor) -> bool:
    return twin.is_meta or twin.layout is not torch.strided or bool(twin.isnan().all())


def _again(subject: Subject, call: Comparable, around_ours: Any, around_twins: Any) -> list[Flaw]:
    assert call.repeat
    ours = call.repeat.operands()
    twins = [twin_of(subject, tensor) for tensor in ours]
    operands = [Operand(x, twin, twin.clone()) for x, twin in zip(ours, twins, strict=True)]
    with around_ours:
        got = call.repeat.perform(ours)
    with around_twins:
        expected = call.repeat.perform(twins)
    named = dict(zip(call.operands, operands, strict=True))
    call = call._replace(computation=call.computation._replace(cancels=True))
    return differences(subject, call._replace(operands=named, got=got, expected=expected))


def beyond_rounding(subject: Subject, call: Comparable, found: list[Flaw]) -> list[Flaw]:
    """What is left of the differences once the twins follow. It may raise Inconclusive."""
    is_numeric = found and all(one.problem.aspect in _NUMERIC for one in found)
    if not is_numeric or not subject.has_values or not _is_lossy(subject):
        return found
    for level in dispatch.handler_levels(subject.cls):
        trail, left = _Trail(subject), None
        try:
            left = _again(subject, call, level(trail.record), level(trail.follow))
        except Skip as doubt:
            trail.doubt = doubt
        except Exception:  # the twins may refuse a rounded operand, such as a singular matrix
            pass
        if not (trail.is_sound and trail.has_rounded):
            continue
        if trail.doubt or left is None:
            raise trail.doubt or Inconclusive("rounding decides its result")
        if all(one.is_mild for one in left):
            return left
    return found


def _is_lossy(subject: Subject) -> bool:
    return bool(subject.rounding_error(subject.dtype) or subject.info.rtol or subject.info.atol)
