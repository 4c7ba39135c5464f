"""Copies of what one call of a user's program took and gave, and their twins."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import Skip, may_refuse
from subclass_lab.oracle.twins import strided_like
from subclass_lab.subject import inference, traits
from subclass_lab.subject.building import build_subject
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.replicas import replica
from subclass_lab.subject.specimen import Specimen

Arguments = tuple[Any, dict[str, Any]]
Read = Callable[[Tensor], Tensor]
T = TypeVar("T")
_ELEMENTS_TRIED, _ROWS_TRIED = 2**16, 32  # of a large instance; tiles are seldom taller


def for_reading(root: T) -> T:
    """Whatever a read caches goes on this. Large memory is not copied for it."""
    return replica(root, borrows_from=inference.LARGE)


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


def _small(instance: Tensor) -> Tensor:
    """The first rows of a large instance, if the class gives them in memory of their own."""
    if instance.is_nested or instance.numel() < inference.LARGE:
        return instance
    with may_refuse():
        rows = max(_ROWS_TRIED, _ELEMENTS_TRIED * len(instance) // instance.numel())
        piece = for_reading(instance)[: rows - rows % _ROWS_TRIED].clone()
        if type(piece) is type(instance) and piece.shape[1:] == instance.shape[1:]:
            return piece
    return instance


def subject_for(trace: Trace, preferred: Any) -> Subject:
    """Its format is tried out on an instance like the one that is judged."""
    candidates = dispatch.tensors_in((preferred, trace.before))
    instances = [x for x in candidates if isinstance(x, trace.cls)]
    best = next((x for x in instances if x.numel() and x.is_floating_point()), instances[0])
    subject = build_subject(Specimen(trace.cls.__name__, (_small(best),)), str(best.device), 0)
    if reason := traits.why_no_dense_twin(subject):
        raise Skip(reason)
    if traits.is_keyed(subject):
        raise Skip("it looks rows up by key")
    return subject
