"""Where the class's code takes another path in another configuration."""

import copy
import pickle
from collections.abc import Callable
from typing import Any

from subclass_lab.cell.paths import Arc, as_data, noting_arcs
from subclass_lab.cell.signals import may_refuse
from subclass_lab.driving.pool import budget_for, driven_handlers, of_the_factory
from subclass_lab.driving.steering import Driver
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.subject.own_code import files_of_its_classes
from subclass_lab.vocabulary.profiles import Divergence

_CALLS = 4  # of each handler, until one works
_PROTOCOLS: tuple[Callable[[Any], Any], ...] = (
    repr,
    copy.copy,
    copy.deepcopy,
    lambda x: pickle.loads(pickle.dumps(x)),
    lambda x: x.__tensor_flatten__(),
    lambda x: x.detach().clone().to("meta"),
    lambda x: (x + x).sum(),
    lambda x: x.mul_(2),
)


def divergence_of(subject: Subject) -> Divergence:
    """Found by the usual call of each handler, and by the protocols, in every configuration."""
    files, ground = files_of_its_classes(subject.cls), of_the_factory(subject)
    calls = []
    with probing():
        for name in driven_handlers(subject):
            driven = Driver(name, ground._replace(leaders=1, covering=()), "paths").drive(
                budget_for(subject, _CALLS)
            )
            calls += [next((one.call for _, one in driven if not one.stop), None)]
        paths, bare = [], set[Arc]()
        for number, configured in enumerate(subject.configurations):
            arcs = set[Arc]()
            with may_refuse(), noting_arcs(files, bare):
                configured.read(configured.make())
            for call in filter(None, calls):
                with may_refuse():
                    arcs |= ground.attempt(call.in_configuration(number)).arcs
            for use in _PROTOCOLS:
                instance = configured.make()
                with may_refuse(), noting_arcs(files, arcs):
                    use(instance)
            paths.append(as_data(arcs))
    return Divergence(tuple(paths), as_data(bare), tuple(ground.covering))
