"""A subject for each combination of options that its factory takes."""

import dataclasses
import itertools
from collections.abc import Iterator

from subclass_lab.cell.signals import Signal
from subclass_lab.cell.thrown import Thrown, summarize
from subclass_lab.subject import inference, options
from subclass_lab.subject.instances import Recipe, Subject
from subclass_lab.vocabulary.pairing import MOST_CONFIGURATIONS, Combination, combinations
from subclass_lab.vocabulary.profiles import ConfigurationLabel
from subclass_lab.vocabulary.words import first_of, plural

_MOST_INFERRED = 16
_NAMES_SHOWN = 8


def with_configurations(subject: Subject) -> Subject:
    """Fill in its ``configurations``, and note what was varied and what was not."""
    info, factory = subject.info, subject.info.from_dense or subject.info.create_fn
    assert factory
    is_inferred = info.options is None
    if is_inferred and not info.ranks and (inferred := options.inferred_options(factory)):
        subject.recipe = subject.recipe._replace(info=dataclasses.replace(info, options=inferred))
    varied, refusals = subject.info.options or {}, list[str]()

    def accepts(combination: Combination) -> bool:
        found = _configured(subject, combination, is_inferred) if any(combination) else None
        if isinstance(found, Subject):
            subject.configurations.append(found)
            found.configurations = subject.configurations
        elif found:
            refusals.append(found)
        return not isinstance(found, str)

    every = combinations([len(values) for values in varied.values()], accepts)
    list(itertools.islice(every, _MOST_INFERRED if is_inferred else MOST_CONFIGURATIONS))
    subject.configurations.sort(key=lambda one: len(_unusual(one.recipe)))  # the plainest first
    if is_inferred:  # a flag that never works may need another input than ours
        working = set().union(*(_unusual(one.recipe) for one in subject.configurations))
        subject.slips[:] = [recipe for recipe in subject.slips if _unusual(recipe) <= working]
    never = [name for name in options.defaults_of(factory) if name not in varied]
    if not subject.is_live:
        subject.notes += _notes(subject, is_inferred, refusals, never)
    return subject


def covering(subject: Subject) -> list[int]:
    """Few of its configurations, among which each option has each of its other values."""
    unseen = [_unusual(one.recipe) for one in subject.configurations] if own_labels(subject) else []
    chosen = []
    while any(unseen):
        best = max(unseen, key=len)
        chosen.append(unseen.index(best))
        unseen = [pairs - best for pairs in unseen]
    return chosen


def _unusual(recipe: Recipe) -> set[tuple[int, int]]:
    return {(option, n) for option, n in enumerate(recipe.combination) if n}


def own_labels(subject: Subject) -> tuple[ConfigurationLabel, ...]:
    """The other kinds of a live model are subjects of their own, and only partners here."""
    is_configured = subject.info.options and not subject.is_live
    return tuple(one.recipe.label for one in subject.configurations) if is_configured else ()


def _configured(usual: Subject, combination: Combination, is_inferred: bool) -> Subject | str:
    """Or why there is none."""
    reasons, slips = [], []
    for shape in dict.fromkeys([usual.recipe.shape, *(usual.info.shapes or inference.SHAPES)]):
        recipe = usual.recipe._replace(shape=tuple(shape), combination=combination)
        try:
            if type(instance := recipe.build()) is not usual.cls:
                return f"{recipe.label.short} gives a {type(instance).__name__}"
            subject = usual.like(recipe)
        except (Exception, Signal) as error:
            reasons.append(f"{recipe.label.short} raises {summarize(error)[:100]}")
            slips.append(
                recipe if isinstance(error, Exception) and Thrown.of(error).is_slip else None
            )
            continue
        # A constructor's flag may describe its input, such as one that is packed already.
        is_off = usual.encoding_error < inference.LOSSY_LIMIT <= subject.encoding_error
        return f"{recipe.label.short} holds other values" if is_inferred and is_off else subject
    usual.slips += filter(None, slips[:1] if all(slips) else [])
    return max(reasons, key=reasons.count)


def _notes(
    subject: Subject, is_inferred: bool, refusals: list[str], never: list[str]
) -> Iterator[str]:
    names = [name for name, values in (subject.info.options or {}).items() if values[1:]]
    if names:
        count = plural(len(subject.configurations), "configuration")
        source = ", from its factory's signature" if is_inferred else ""
        yield f"{count} of {first_of(names, _NAMES_SHOWN)}{source}"
    if refusals:
        yield f"{plural(len(refusals), 'combination')} left out, as {refusals[0]}"
    if never:
        yield f"never varied: {first_of(never, _NAMES_SHOWN)} (list values in `options`)"
