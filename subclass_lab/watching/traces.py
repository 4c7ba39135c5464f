"""Copies of what one call of a user's program took and gave, and their twins."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import Skip
from subclass_lab.oracle.twins import strided_like
from subclass_lab.subject import traits
from subclass_lab.subject.building import build_subject
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.specimen import Specimen

Arguments = tuple[Any, dict[str, Any]]
Read = Callable[[Tensor], Tensor]


class Trace(NamedTuple):
    """A call's arguments before and after it, and its result."""

    cls: type[Tensor]
    func: Any
    before: Arguments
    after: Arguments
    result: Any

    def perform(self, tensors: list[Tensor]) -> Any:
        """The same call, on these in the place of its tensors."""
        supply = iter(tensors)
        args, kwargs = dispatch.map_tensors(lambda _: next(supply), self.before)
        return self.func(*args, **kwargs)


def twins_for(arguments: Arguments, read: Read) -> Arguments:
    twin_of = functools.cache(lambda key: strided_like(read(tensors[key]), tensors[key]))
    tensors = {id(x): x for x in dispatch.tensors_in(arguments)}
    return dispatch.map_tensors(lambda x: twin_of(id(x)), arguments)


def subject_for(trace: Trace, preferred: Any) -> Subject:
    """Its format is tried out on an instance like the one that is judged."""
    candidates = dispatch.tensors_in((preferred, trace.before))
    instances = [x for x in candidates if isinstance(x, trace.cls)]
    best = next((x for x in instances if x.numel() and x.is_floating_point()), instances[0])
    subject = build_subject(Specimen(trace.cls.__name__, (best,)), str(best.device), 0)
    if reason := traits.why_no_dense_twin(subject):
        raise Skip(reason)
    if traits.is_keyed(subject):
        raise Skip("it looks rows up by key")
    return subject
