"""Importing a library, and the two models that a workflow is compared on."""

import importlib
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from packaging.version import Version
from torch import Tensor, nn

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import randomness
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import NotRun, Skip, expect, no_dense_workflow
from subclass_lab.cell.thrown import after_its_twin, summarize
from subclass_lab.oracle.tolerance import Computation
from subclass_lab.oracle.twins import expect_agreement, twin_of
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_a_linear_weight, require_dense_twin, require_values
from subclass_lab.subject.workloads import compute_on_its_value
from subclass_lab.vocabulary.causes import TYPE_LOST

PATIENCE = 120  # for the imports
# From two weights to the tensors to compare, by name.
Workflow = Callable[[Any, Any], dict[str, Any]]


@InScripts.LEFT_OUT
def imported(subject: Subject, name: str, may_be_packed: bool = False) -> Any:
    """Only for a subject whose cell will run."""
    (require_values if may_be_packed else require_dense_twin)(subject)
    require_a_linear_weight(subject)
    if subject.info.ranks:
        raise Skip("its ranks would have to share these files and models")
    return import_library(name)


def import_library(name: str) -> Any:
    package = name.partition(".")[0]
    try:
        with randomness.restoring():
            return importlib.import_module(name)
    except ImportError as error:
        if error.name == package:
            raise NotRun(f"it needs {package}; install the extra subclass-lab[libraries]") from None
        raise NotRun(f"{package} cannot be imported: {summarize(error)[:120]}") from None


@InScripts.SETTLED
def dtype_keyword() -> str:
    """What ``from_pretrained`` calls it."""
    return "dtype" if Version(version("transformers")) >= Version("4.56") else "torch_dtype"


def as_weight(subject: Subject, x: Tensor) -> Any:
    return nn.Parameter(x, False) if type(x) is Tensor else subject.parameter(x, False)


def layers(subject: Subject, x: Tensor, y: Tensor) -> Any:
    """Linear layers 0 and 2 have these frozen weights, with a plain layer between them."""
    rows, columns = subject.shape
    options: Any = {"device": subject.device, "dtype": subject.dtype}
    seed_torch(0)
    sizes = (columns, rows), (rows, columns), (columns, rows)
    model: Any = nn.Sequential(*(nn.Linear(*size, **options) for size in sizes))
    model[0].weight, model[2].weight = as_weight(subject, x), as_weight(subject, y)
    for layer in (model[0], model[2]) if subject.misreports else ():
        compute_on_its_value(subject, layer)
    return model


def batch(subject: Subject) -> Tensor:
    return subject.plain((3, subject.shape[1]))


def expect_like_plain(subject: Subject, workflow: Workflow, encodings: int = 0) -> dict[str, Any]:
    """Returns what the workflow gave for instances."""
    x, y = subject.make(), subject.make_other()
    twins = twin_of(subject, x), twin_of(subject, y)
    try:
        due = workflow(*twins)
    except Exception as error:
        raise no_dense_workflow(error) from None
    with after_its_twin():
        got = workflow(x, y)
    for name, wanted in due.items():
        computation = Computation([wanted.detach()], encodings=encodings)
        expect_agreement(subject, got[name], wanted.detach(), name, None, computation)
    return got


def expect_class_kept(subject: Subject, weight: Tensor, when: str) -> None:
    message = f"{when}, the weight is a {type(weight).__name__}"
    expect(isinstance(weight, subject.cls), message, TYPE_LOST)
