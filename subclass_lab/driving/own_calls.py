"""Find the calls of one of a class's own methods that work, and those that should."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from subclass_lab.cell.paths import Arc, add_to_coverage, noting_arcs
from subclass_lab.cell.signals import Skip, may_refuse
from subclass_lab.driving.attempts import as_a_step, instance_of, operands_of, perform
from subclass_lab.driving.choices import Scene
from subclass_lab.driving.composing import Form
from subclass_lab.driving.supplying import Supplier, Value
from subclass_lab.oracle.own_results import parts_of_a_result
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.own_code import files_of_its_classes
from subclass_lab.subject.own_methods import OwnMethod
from subclass_lab.subject.traits import stands_for_another_tensor, trait
from subclass_lab.vocabulary.driven import DrivenCall, Member

_OF_EACH_STATE, _OF_EACH_PARAMETER = 3, 8  # calls that work


@trait
def _files(subject: Subject) -> tuple[str, ...]:
    return files_of_its_classes(subject.cls)


@dataclass
class OwnCalls:
    """Attributes:
    working: each with its result, by the path that it takes and the kind of its operands.
    expected: calls that raise, though their arguments are surely ones that the method is for.
    error: the first exception, for a method that no call fits.
    """

    subject: Subject
    method: OwnMethod
    working: dict[object, tuple[DrivenCall, Any]] = field(default_factory=dict)
    expected: list[tuple[DrivenCall, Exception]] = field(default_factory=list)
    error: tuple[DrivenCall, Exception] | None = None

    def try_on(self, form: Form, configuration: int, is_usual: bool = False) -> None:
        """Only a usual instance is one that the method is surely for."""
        with may_refuse():
            supplier = self._supplier(form, configuration)
            fits: list[dict[str, Value]] = []
            for given in supplier.with_the_required():
                is_sure = is_usual and all(map(supplier.is_well_defined, supplier.required))
                if self._works(supplier.call(given), is_sure and (bool(fits) or not given)):
                    fits.append(given)
                if len(fits) == _OF_EACH_STATE and not is_sure:
                    break
            for given in fits[:1] + fits[1:][-1:]:
                self._vary(supplier, given, is_usual)

    def surprises(self) -> Iterator[DrivenCall]:
        """A method that no new instance suits may need a state, as ``pop`` needs a ``push``."""
        suits_a_new_one = any(not call.members[0].steps for call, _ in self.working.values())
        for call, error in self.expected:
            if suits_a_new_one or not (call.members[0].steps or isinstance(error, LookupError)):
                yield call

    def _supplier(self, form: Form, configuration: int) -> Supplier:
        subject, x = self.subject, form.member._replace(configuration=configuration)
        instance = instance_of(subject, x)
        other = tuple(instance.to_dense().shape) if stands_for_another_tensor(subject) else ()
        scene = Scene(form.shape, form.dtype, str(subject.device))
        return Supplier(self.method, x, scene, subject.cls, other)

    def _vary(self, supplier: Supplier, given: dict[str, Value], is_usual: bool) -> None:
        for parameter in supplier.optional:
            is_sure = is_usual and supplier.is_well_defined(parameter)
            calls = (
                supplier.call(given | {parameter.name: v}) for v in supplier.values_of(parameter)
            )
            for count, _ in enumerate(call for call in calls if self._works(call, is_sure)):
                if count + 1 >= (_OF_EACH_PARAMETER if is_sure else 2):
                    break

    def _works(self, call: DrivenCall, is_expected: bool) -> bool:
        arcs = set[Arc]()
        try:
            operands = operands_of(self.subject, call)
            # A sparse result of arguments that do not fit would be read past its end.
            with torch.sparse.check_sparse_tensor_invariants():
                with noting_arcs(_files(self.subject), arcs):
                    result = perform(call, operands, self.subject)
                parts_of_a_result(result, self.subject.configured(call.configuration).read)
        except Skip:
            return False
        except Exception as error:
            self.error = self.error or (call, error)
            self.expected += [(call, error)] * is_expected
            return False
        finally:
            add_to_coverage(arcs)
        kinds = tuple((type(x), x.dim()) for x in operands[1:])
        self.working.setdefault((frozenset(arcs), kinds, type(result)), (call, result))
        return True


def steps_to_results(calls: OwnCalls) -> Iterator[tuple[Member, Any]]:
    """The instances that its calls give, for the pool. None is built from parts that we guess."""
    for call, result in calls.working.values():
        member, instance = as_a_step(call, result, 0)
        if isinstance(instance, calls.subject.cls) and len(call.operands) == 1:
            yield member, instance
