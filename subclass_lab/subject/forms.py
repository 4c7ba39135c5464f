"""Instances beyond the default one."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import Skip, may_refuse, refusable
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.transports import Reducer
from subclass_lab.vocabulary.checks import Param

Form = Callable[[Subject], Any]
Make = Callable[[int], Any]  # from a variant number to an instance
# Stock torch takes a wrapper with a storage offset for real memory, and tries to share it.
OFFSET_SEGFAULT = ("*form=sliced*transport=forking*", "*form=negated*transport=forking*")


def _transposed(subject: Subject) -> Any:
    dense = subject.recipe.dense()
    if dense.dim() < 2:
        raise Skip("its input has no two dimensions to swap")
    return subject.wrap(dense.mT.contiguous().mT)


def _strided(subject: Subject) -> Any:
    dense = subject.recipe.dense()
    return subject.wrap(torch.stack([dense, dense], -1)[..., 0])


def _sliced(subject: Subject) -> Any:
    with refusable():
        view = subject.make()[1:]
    if type(view) is not subject.cls:
        raise Skip(f"a slice of it is a {type(view).__name__}")
    return view


def _other_shape(subject: Subject) -> Any:
    shapes = subject.info.shapes or [(*subject.recipe.shape[:-1], 2 * subject.recipe.shape[-1])]
    if tuple(shapes[-1]) == subject.recipe.shape:
        raise subject.unlisted_input() if subject.is_live else Skip("its info lists one shape")
    return subject.make_shaped(tuple(shapes[-1]))


def _large(subject: Subject) -> Any:
    """Past any block size, and a multiple of none."""
    *rest, last = subject.recipe.shape
    return subject.make_shaped((*(n + 1 for n in rest), last + 301))


def _complex(subject: Subject) -> torch.Tensor:
    return subject.recipe._replace(dtype=torch.complex64).dense()


def of_dtype(dtype: torch.dtype) -> Form:
    return lambda subject: subject.wrap(subject.recipe._replace(dtype=dtype).dense())


_FORMS: dict[str, Any] = {
    "transposed": _transposed,
    "strided": _strided,
    "sliced": _sliced,
    "resized": _other_shape,
    "large": _large,
    "scalar": lambda subject: subject.make_shaped(()),
    "empty": lambda subject: subject.make_shaped((0, *subject.recipe.shape[1:])),
    "float64": of_dtype(torch.float64),
    "bfloat16": of_dtype(torch.bfloat16),
    "int64": of_dtype(torch.int64),
    "float8": of_dtype(torch.float8_e4m3fn),
    "conjugated": lambda subject: subject.wrap(_complex(subject).conj()),
    "negated": lambda subject: subject.wrap(_complex(subject).conj().imag),
    "meta": lambda subject: subject.wrap(subject.recipe.dense().to("meta")),
}
FORM = Param("form", _FORMS)
USUAL_FORM = ("form", "resized")


# Round trips treat every rank alike, so only operations are tried on these.
RANKS: dict[str, Form] = {
    "vector": lambda subject: subject.make_shaped(subject.recipe.shape[-1:]),
    "one_row": lambda subject: subject.make_shaped((1, *subject.recipe.shape[1:])),
    "batched": lambda subject: subject.make_shaped((2, *subject.recipe.shape)),
}


def fresh_then_copied(reducer: Reducer, make: Callable[[], Any]) -> Iterator[Any]:
    """An instance, then a deep copy of one, which was built without ``__init__``.

    The copy is left out if it cannot be made: the deepcopy checks report that.
    """
    yield make()
    copies = []
    with may_refuse():
        copies.append(reducer.deepcopy(make()))
    yield from copies


def maker(subject: Subject, as_param: bool = False) -> Make:
    return lambda variant: subject.make(as_param=as_param, variant=variant)


def maker_of(subject: Subject, dtype: torch.dtype) -> Make:
    """Instances that have this dtype."""
    if dtype is subject.dtype:
        return maker(subject)
    recipe = subject.recipe._replace(dtype=dtype)

    def make(variant: int) -> Any:
        instance = subject.wrap(recipe._replace(seed=recipe.seed + variant).dense())
        if instance.dtype is not dtype:
            raise Skip(f"its factory turns {dtype} into {instance.dtype}")
        return instance

    return make


@InScripts.LEFT_OUT
def for_a_thousand_values(subject: Subject) -> tuple[tuple[int, ...], int]:
    """The factory's input and how many instances: a tall one, if the class takes it."""
    usual, count = subject.recipe.shape, 1 + 1000 // max(1, math.prod(subject.shape))
    with contextlib.suppress(Skip, IndexError):
        tall = (usual[0] * count, *usual[1:])
        if subject.make_shaped(tall).numel() >= 1000:
            return tall, 1
    return usual, count
