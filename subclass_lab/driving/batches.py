"""The ways in which instances become a batch: torch's, the class's own and its library's."""

import inspect
import sys
from collections.abc import Iterator

from subclass_lab.subject.inference import takes_one_argument
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.own_methods import own_methods, why_never_called

_SAMPLES = "[{x}, {x}.clone(), {x}.clone()]"
_VERBS = {"collate", "stack", "batch"}


def batching_steps(subject: Subject) -> Iterator[str]:
    for name, kind, function in own_methods(subject).values():
        if kind == "classmethod" and _is_for_batches(subject, name, function):
            yield f"type({{x}}).{name}({_SAMPLES})"
    parts, seen = subject.cls.__module__.split("."), set[int]()
    for home in (".".join(parts[:length]) for length in range(1, len(parts) + 1)):
        for name, function in list(vars(sys.modules[home]).items()) if home in sys.modules else ():
            is_its_own = (
                inspect.isfunction(function) and str(function.__module__).split(".")[0] == parts[0]
            )
            is_a_collator = is_its_own and "collate" in name.split("_") and home != "__main__"
            if is_a_collator and id(function) not in seen and takes_one_argument(function):
                seen.add(id(function))
                if _is_for_batches(subject, name, function):
                    yield f"resolve_name('{home}:{name}')({_SAMPLES})"
    yield f"torch.utils.data.default_collate({_SAMPLES})"


def _is_for_batches(subject: Subject, name: str, function: object) -> bool:
    is_named_so = not name.startswith("_") and not _VERBS.isdisjoint(name.split("_"))
    return is_named_so and not why_never_called(subject, name, function)
