"""Turn what the user gave into a Subject, or say once why that cannot be done."""

import contextlib
import dataclasses
import itertools
import math
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from subclass_lab.cell.thrown import described
from subclass_lab.info import SubclassInfo
from subclass_lab.processes.child import is_ctrl_c
from subclass_lab.results import LabError
from subclass_lab.subject import inference
from subclass_lab.subject.configurations import with_configurations
from subclass_lab.subject.instances import Recipe, Subject
from subclass_lab.subject.invariants import give_an_invariant
from subclass_lab.subject.specimen import Specimen, error_of_its_bytes, error_of_its_codes
from subclass_lab.vocabulary.roles import FROZEN, TRAINED
from subclass_lab.zoo import subclass_db

Given = SubclassInfo | Specimen | Callable[..., Any]


# What a registered info says of its class, however an instance was made.
_OF_ANY_INSTANCE: tuple[str, ...] = (
    "to_dense",
    "rtol",
    "atol",
    "ignore",
    "views",
    "autograd",
    "masked",
    "keyed",
)
_OF_ANY_INSTANCE += ("invariant", "redefines", "role")


class _Unusable(Exception):
    """One attempt to build and read an instance did not work."""


def name_of(given: Given) -> str:
    is_named = isinstance(given, SubclassInfo | Specimen)
    return getattr(given, "name" if is_named else "__name__", None) or f"{given}"


def run_setup(given: Given) -> None:
    if setup := getattr(given, "setup", None):
        try:
            setup()
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            raise LabError(f"the setup of {name_of(given)} raised {described(error)}") from None


def build_subject(given: Given, device: str, seed: int) -> Subject:
    """``given`` is an info, a specimen, a class, or a ``from_dense`` function."""
    subject = with_configurations(_in_its_default(given, device, seed))
    for name in subject.info.redefines:
        if not (hasattr(torch.Tensor, name) or hasattr(torch.Tensor, f"__{name}__")):
            raise LabError(f"{subject.info.name} redefines {name!r}, which is no method of Tensor")
    give_an_invariant(subject)
    return subject


def _in_its_default(given: Given, device: str, seed: int) -> Subject:
    if isinstance(given, Specimen):
        return _of_a_specimen(given, torch.device(device), seed)
    reasons: list[str] = []
    built = []
    for label, info in _candidates(given):
        try:
            subject = _probe(info, given, torch.device(device), seed)
        except _Unusable as problem:
            reasons.append(f"{label} {problem}")
            continue
        if info.convert and not (info.autograd or subject.recipe.call_factory(None).requires_grad):
            _declare(subject, autograd="leaf" if TRAINED in (info.role or ()) else "frozen")
        if isinstance(given, type):
            subject.factory_label = label
            subject.notes.insert(0, f"built with {label}")
        built.append(subject)
        if subject.encoding_error < inference.LOSSY_LIMIT:
            return _completed(subject, given)
    if built:
        return _completed(built[0], given)
    is_told = isinstance(given, SubclassInfo) and (given.to_dense or given.convert)
    advice = "" if is_told else _template(given)
    raise LabError("\n".join([f"cannot check {name_of(given)}:", *reasons]) + advice)


def _of_a_specimen(specimen: Specimen, device: torch.device, seed: int) -> Subject:
    """With values of the lab's own, if a write puts them into a copy."""
    first = specimen.samples[0]
    known = subclass_db.get(type(first))
    declared = {name: getattr(known, name) for name in _OF_ANY_INSTANCE} if known else {}
    declared |= {"shapes": [specimen.shape], "dtypes": [first.dtype], "options": specimen.options}
    if specimen.is_packed and not declared.get("to_dense"):
        declared["to_dense"] = specimen.to_dense
    subject = None
    with contextlib.suppress(_Unusable):
        info = SubclassInfo(specimen.name, from_dense=specimen.from_dense, **declared)
        subject = _probe(info, specimen, device, seed)
    if subject and subject.encoding_error < inference.LOSSY_LIMIT:
        values = "other values are written into it"
    else:
        why = "leaves other values in it" if subject else "raises"
        values = f"copy_ from a plain tensor {why}, so it keeps its own"
        try:
            info = SubclassInfo(specimen.name, specimen.create_fn, **declared)
            subject = _probe(info, specimen, device, seed)
        except _Unusable as problem:
            raise LabError(f"cannot check {specimen.name}: copying it {problem}") from None
        subject.assumed_error = error_of_its_codes(first)
        if specimen.is_packed:
            subject.assumed_error = error_of_its_bytes(first, math.prod(subject.shape))
    subject.is_live = True
    subject.notes.insert(0, f"{specimen.origin}; {values}")
    if specimen.is_frozen and subject.is_lossy and not info.autograd:
        _declare(subject, autograd="frozen")
    if specimen.is_a_weight and not info.role:
        _declare(subject, role=TRAINED if subject.trains and not specimen.is_frozen else FROZEN)
    if specimen.config:
        _declare(subject, quantization_config=specimen.quantization_config)
    subject.new_layer = specimen.new_layer if specimen.layer else None
    return _completed(subject, specimen)


def _declare(subject: Subject, **fields: Any) -> None:
    subject.recipe = subject.recipe._replace(info=dataclasses.replace(subject.info, **fields))


def _candidates(given: SubclassInfo | Callable[..., Any]) -> Iterator[tuple[str, SubclassInfo]]:
    if isinstance(given, SubclassInfo):
        yield next(n for n in ("convert", "from_dense", "create_fn") if getattr(given, n)), given
    elif isinstance(given, type):
        for label, factory in inference.factories(given):
            yield label, SubclassInfo(given.__name__, from_dense=factory)
    else:
        yield f"{name_of(given)}(dense)", SubclassInfo(name_of(given), from_dense=given)
        yield f"{name_of(given)}(model)", SubclassInfo(name_of(given), convert=given)


def _probe(info: SubclassInfo, given: Given, device: torch.device, seed: int) -> Subject:
    shapes, dtypes = inference.SHAPES, inference.DTYPES if info.from_dense else inference.DTYPES[:1]
    if info.convert:
        shapes, dtypes = inference.LAYER_SHAPES, inference.LAYER_DTYPES  # type: ignore[assignment]
    first_problem, reshaping = None, None
    for dtype, shape in itertools.product(info.dtypes or dtypes, info.shapes or shapes):
        if reshaping and dtype is not reshaping.recipe.dtype:
            break
        try:
            subject = _attempt(Recipe(info, tuple(shape), dtype, device, seed), given)
        except _Unusable as problem:
            first_problem = first_problem or problem
            if info.shapes and (info.dtypes or not info.from_dense):
                break  # the user says that this input works
            continue
        # A factory may add dimensions to a small input, and leave a larger one as it is.
        if info.shapes or not info.from_dense or subject.is_ragged or subject.shape == tuple(shape):
            return subject
        reshaping = reshaping or subject
    if reshaping:
        return reshaping
    if info.convert and info is given and not info.shapes:
        tried = f"Layers of up to {shapes[-1]} failed too; if it takes other sizes, list them"
        raise _Unusable(f"{first_problem}\n{tried} in `shapes`.")
    raise first_problem or AssertionError("there is always a shape to try")


def _attempt(recipe: Recipe, given: Given) -> Subject:
    info = recipe.info
    tried = f"{recipe.dtype} {recipe.shape}" if info.from_dense else str(recipe.shape)
    instance = _guarded(lambda: recipe.build(), f"raised on {tried}")
    wanted: type[Tensor] = given if isinstance(given, type) else Tensor
    if not isinstance(instance, wanted):
        raise _Unusable(f"returned a {type(instance).__name__}, not a {wanted.__name__}")
    if type(instance) is Tensor and not isinstance(given, type | SubclassInfo):
        raise _Unusable("returned a plain tensor, not an instance of a subclass")

    dense = recipe.dense() if info.from_dense else None
    notes, name = [], ""
    reader: inference.Reader
    may_be_hollow = info.has_values is None and not info.to_dense
    if info.has_values is False or (may_be_hollow and inference.holds_no_values(instance)):
        name, reader = inference.NO_VALUES, torch.Tensor.detach
    elif info.to_dense:
        reader = info.to_dense
        _guarded(lambda: inference.read_with(reader, instance), "worked, but to_dense raised")
    elif chosen := inference.choose_reader(instance, dense):
        name, reader = chosen
        if not isinstance(given, SubclassInfo) or name.startswith(inference.INNER):
            notes.append(f"read with {name}")
    else:
        raise _Unusable(f"returned a {type(instance).__name__}, but no way to read its value works")
    if use := info.use:
        _guarded(lambda: use(recipe.build()), "worked, but use raised")
    return Subject(recipe, reader, name, notes)


def _guarded(step: Callable[[], Any], problem: str) -> Any:
    try:
        return step()
    except BaseException as error:
        if is_ctrl_c(error):
            raise
        raise _Unusable(f"{problem}: {described(error)}") from None


def _completed(subject: Subject, given: Given) -> Subject:
    """Fill in what a bare class or function does not say."""
    if isinstance(given, SubclassInfo):
        return subject
    if not isinstance(given, type | Specimen):
        _declare(subject, name=subject.cls.__name__)
    try:
        instance = subject.make()
        closed = isinstance(instance + instance, subject.cls)
    except Exception:
        closed = True  # no evidence of the other design
    _declare(subject, closed_under_ops=closed)
    return subject


def _template(given: Given) -> str:
    info = textwrap.indent(f"INFO = {info_template(given, name_of(given))}", "    ")
    live = "Name an instance of it as the target, or a model or state dict that holds one."
    return f"\n\n{live}\nOr say how to build and read it, and name INFO:\n\n{info}"


def info_template(given: Given, spelled: str) -> str:
    """The info to fill in, for what the source code ``spelled`` names."""
    call = inference.likeliest_call(given, spelled) if isinstance(given, type) else "..."
    call = call if "..." in call else "..."  # a call with nothing to fill in has just failed
    return f"""SubclassInfo(
    {name_of(given)!r},
    from_dense=lambda dense: {call},  # a plain tensor to an instance
    # to_dense=lambda x: ...,  and back, if the lab finds no way
    # shapes=[(32, 64)],  if it accepts only some
    # convert=lambda model: ...,  in place of from_dense, if its users convert a model
)"""
