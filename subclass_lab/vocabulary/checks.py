"""What a check is, and the ``@check`` decorator of the built-in ones."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from subclass_lab.vocabulary.areas import Conduct, conduct_of

F = TypeVar("F", bound=Callable[..., None])
Level = Literal["required", "optional", "advisory"]


@dataclass(frozen=True)
class Param:
    """One argument of a check, and its values by the label that cell ids show.

    ``lazy`` describes values that take seconds to list, and so are listed only to be run.
    ``of_subject`` lists the labels where they vary with the subject; each is then its own value.
    """

    name: str
    values: Mapping[str, Any]
    lazy: str | None = None
    of_subject: Callable[[Any], Iterable[str]] | None = None

    @classmethod
    def of(cls, name: str, *values: Any) -> "Param":
        return cls(name, {str(value): value for value in values})

    def only(self, *labels: str) -> "Param":
        return Param(self.name, {label: self.values[label] for label in labels})


@dataclass(frozen=True)
class Check:
    """A property of plain tensors, and what its docstring says about it.

    Attributes:
        level: an exception is a failure of a required check, and a refusal in an optional one.
            An advisory check only warns.
        patience: seconds on top of the time limit, for torch's own slow work.
        of_torch: it involves no subject, so it runs on plain tensors alone, with no control.
        crashes: globs of the cells where torch itself segfaults. Those never run in the
            caller's process.
        has_control: whether a cell that fails is run on the control too.
        wrapper_fix: what follows ``fix`` for a class with ``__torch_dispatch__``.
        methods: the methods of Tensor that it tests. A class that overrides one cannot blame torch.
        ranks: how many processes run it together, or that by the label of its first parameter.
        relies_on: for such a check, lines of torch code that torch runs on each rank's instance.
            If one of them is wrong in a single process, that is the cause.
    """

    area: str
    id: str
    function: Callable[..., None]
    params: tuple[Param, ...]
    level: Level
    of_torch: bool
    crashes: tuple[str, ...]
    patience: float
    rule: str
    why: str
    fix: str
    workaround: str | None
    has_control: bool = True
    wrapper_fix: str = ""
    methods: tuple[str, ...] = ()
    ranks: int | Mapping[str, int] | None = None
    relies_on: tuple[str, ...] = ()
    _conduct: Conduct = Conduct()  # noqa: RUF009

    def __reduce__(self) -> tuple[Any, ...]:
        """Only for a forked child, which has its parent's checks at the same addresses."""
        return _sent, (id(self),)

    def ranks_of(self, labels: tuple[tuple[str, str], ...]) -> int | None:
        if isinstance(self.ranks, Mapping):
            return self.ranks[labels[0][1]] if labels else None
        return self.ranks

    @property
    def is_lazy(self) -> bool:
        return any(param.lazy for param in self.params)

    @property
    def _varies(self) -> bool:
        return any(param.of_subject for param in self.params)

    def cells(self) -> Iterator[tuple[tuple[str, str], ...]]:
        """Each combination of parameters, as (name, label) pairs.

        Where they vary with the subject, one cell with no label stands for them all.
        """
        if self._varies:
            return iter([()])
        return itertools.product(*([(p.name, label) for label in p.values] for p in self.params))

    def arguments(self, labels: tuple[tuple[str, str], ...]) -> dict[str, Any]:
        if self._varies:
            return dict(labels)
        return {p.name: p.values[dict(labels)[p.name]] for p in self.params}


CHECKS: dict[str, Check] = {}
FOR_FORKS: dict[int, Check] = {}  # by id; enter a check here before the fork that is to get it


def _sent(identity: int) -> Check:
    return FOR_FORKS[identity]


def check(
    *,
    params: tuple[Param, ...] = (),
    level: Level = "required",
    easier: tuple[str, str] | None = None,
    area: str = "",
    is_scenario: bool = False,
    only_prepares: bool = False,
    **attributes: Any,
) -> Callable[[F], F]:
    """Register a built-in check, by default in the area that its module is named after."""

    def register(function: F) -> F:
        made = check_of(function, area or function.__module__.split(".")[2], params, level)
        conduct = made._conduct._replace(
            easier=easier, is_scenario=is_scenario, only_prepares=only_prepares
        )
        made = replace(made, _conduct=conduct, **attributes)
        if made.of_torch:
            made = replace(made, has_control=False, fix="this is a bug in torch; report it there.")
        CHECKS[made.id] = made
        return function

    return register


def check_of(function: Any, area: str, params: Iterable[Param], level: Level) -> Check:
    """The docstring is the rule, then maybe "Why:", "Fix:", "Wrappers:" and "Workaround:"."""
    heading = r"(?m)^ *(Why|Fix|Wrappers|Workaround):"
    rule, *rest = re.split(heading, inspect.getdoc(function) or "")
    sections = {key: _one_line(text) for key, text in zip(rest[::2], rest[1::2], strict=True)}
    name = f"{area}.{function.__name__.replace('_', '-')}"
    ordered = tuple(sorted(params, key=lambda param: param.name))
    why, fix = sections.get("Why", ""), sections.get("Fix", "")
    texts = _one_line(rule), why, fix, sections.get("Workaround")
    made = Check(area, name, function, ordered, level, False, (), 0, *texts)
    return replace(made, wrapper_fix=sections.get("Wrappers", ""), _conduct=conduct_of(area))


def _one_line(text: str) -> str:
    return " ".join(text.replace("``", "`").split())
