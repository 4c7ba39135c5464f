"""All that a declaration or an inference switches off, in words for the report."""

from collections.abc import Iterator

from torch import Tensor

from subclass_lab import snapshot
from subclass_lab.cell.signals import may_refuse
from subclass_lab.subject import toy_model, traits
from subclass_lab.subject.acceptance import activation_error, is_held_to_the_original
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.roles import roles_of
from subclass_lab.vocabulary.roles import ROLES
from subclass_lab.vocabulary.words import first_of

_PATHS_NAMED = 4


def switched_off(subject: Subject) -> list[str]:
    found: list[str] = []
    for notes in (
        _of_values,
        _of_tolerance,
        _of_the_device,
        _of_behaviour,
        _of_state,
        _of_its_role,
    ):
        with may_refuse():  # the cells report what it raises
            found.extend(notes(subject))
    return found


def _of_values(subject: Subject) -> Iterator[str]:
    if not subject.has_values:
        yield "it holds no values, so only its structure is checked"
    elif reason := traits.why_no_dense_twin(subject):
        yield reason
    if subject.is_blank:
        yield "its factory gives only zeros, so no cell that compares values can pass"
    if subject.has_values and traits.is_keyed(subject):
        yield "keyed: indexing by position is not checked"


def _of_tolerance(subject: Subject) -> Iterator[str]:
    info = subject.info
    if info.rtol is not None or info.atol is not None:
        yield f"declared tolerance: rtol={info.rtol or 0:g}, atol={info.atol or 0:g}"
    elif subject.assumed_error:
        step = f"{2 * subject.assumed_error:.1%} of the largest value"
        yield f"lossy: going by the bits in its codes, it may be off by one step, {step}"
    elif subject.has_values and (error := subject.rounding_error(subject.dtype)) > 1e-6:
        yield f"lossy: what it encodes may be off by one step, {2 * error:.1%} of the largest value"


def _of_the_device(subject: Subject) -> Iterator[str]:
    if subject.device.type == "cuda":
        yield "TF32 is turned off, so that float32 results can be compared"


def _of_behaviour(subject: Subject) -> Iterator[str]:
    info = subject.info
    if subject.autograd == "frozen":
        remedy = "" if info.autograd else '; if it trains, declare autograd="leaf"'
        yield f"{'' if info.autograd else 'taken for '}frozen, so it is not trained{remedy}"
    elif subject.is_lossy and subject.trains and not info.autograd:
        yield 'it takes a gradient step, so it is trained, unless you declare autograd="frozen"'
    elif subject.autograd == "none":
        yield "it takes no part in autograd"
    if not info.views:
        yield "views=False: a write through a view may raise"
    if not info.closed_under_ops:
        yield "its operations may return plain tensors"


def _of_its_role(subject: Subject) -> Iterator[str]:
    if subject.is_live or not subject.info.role:
        roles = roles_of(subject)
        if roles != ROLES:
            yield f"its role is taken to be {' and '.join(roles)}"
    toy_model.require_a_model(subject, toy_model.USUAL)
    if is_held_to_the_original(subject, toy_model.USUAL):
        off = f"{activation_error(subject):.1%} off"
        yield f"its layers do more than multiply, so the unconverted model is their twin, {off}"
    elif error := activation_error(subject):
        yield f"a model's output is {error:.1%} off, which is taken for rounded activations"


def _of_state(subject: Subject) -> Iterator[str]:
    if ignored := [*subject.info.ignore, *sorted(traits.volatile_paths(subject))]:
        yield f"not compared: {first_of(ignored, _PATHS_NAMED)}"
    held = snapshot.attributes(subject.make())
    metadata = [name for name, value in held.items() if not isinstance(value, Tensor)]
    if metadata and set(metadata) <= set(traits.default_attributes(subject)):
        names = first_of(metadata, _PATHS_NAMED)
        yield (
            f"its attributes ({names}) are all None or defaults, so a reset "
            "may not show; give an info whose factory sets others"
        )
