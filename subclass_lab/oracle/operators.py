"""What is special about an operator or a torch function, for whoever compares its calls.

Its schema and tags say most of it. The rest is listed here by whole names, without underscores.
"""

import functools
from typing import Any, NamedTuple

import torch

from subclass_lab._torch import operators, schemas

_STEER_AUTOGRAD = {"backward", "grad", "requires_grad", "retain_grad"}
_PRINT = {"str", "format"}
_UNWRITTEN = {"empty", "empty_like", "empty_permuted", "empty_strided"}
_UNWRITTEN |= {"new_empty", "new_empty_strided"}
_RESIZE = {"resize", "resize_as", "resize_output", "reshape_alias"}
_ITS_OWN_MEANING = {"to_dense", "dequantize", "values", "indices", "coalesce", "set", "data"}
_TO_SPARSE = {
    "to_sparse",
    *(f"to_sparse_{layout}" for layout in ("coo", "csr", "csc", "bsr", "bsc")),
}
_ALIAS_UNSAID = {"unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_PICK_ROWS = {"select", "index", "index_select", "getitem"}
_WITH_A_WORKSPACE = {"mkldnn_rnn_layer", "cudnn_rnn", "miopen_rnn", "cudnn_batch_norm"}
# Methods of Tensor that compute, under another name than that of their operator.
_METHODS = {"getitem", "setitem", "truediv", "floordiv", "mod", "invert", "type", "cpu", "cuda"}
_METHODS |= {"float", "double", "half", "bfloat16", "int", "long", "bool", "tolist"}
_HOMES_OF_FUNCTIONS = ("torch.nn.functional", "torch.functional")
# An operator with such an argument draws nothing while that is zero or False.
_SWITCHES = ("train", "training", "dropout", "dropout_p")


class OperatorTraits(NamedTuple):
    """The default is that of a call which is several operators.

    Attributes:
        family: ``add`` for ``aten.add_.Tensor`` and for ``torch.Tensor.add``.
        computes: False if it only asks about a tensor, or steers autograd.
        is_known: it is ATen's, or is made of those, so running it twice does no harm.
        is_foreign: it is another library's, or a collective.
        why_not: why no twin can tell its right result.
        addresses_memory: its values depend on where the elements lie.
        may_alias: its result may share an operand's memory.
        returns_a_workspace: bytes for its backward pass, not all of which it has written.
    """

    family: str = ""
    computes: bool = True
    is_known: bool = True
    is_foreign: bool = False
    why_not: str | None = None
    addresses_memory: bool = False
    may_alias: bool = False
    picks_rows: bool = False
    makes_sparse: bool = False
    returns_a_workspace: bool = False
    is_unwritten: bool = False


@functools.lru_cache(maxsize=8192)
def traits_of(func: Any) -> OperatorTraits:
    """``func`` is an operator, a function, a method of Tensor, or the name of an OpInfo."""
    overloads = operators.overloads_of(func)
    if overloads:
        name = overloads[0].overloadpacket.__name__
        is_foreign = overloads[0].namespace not in ("aten", "prim", "prims")
    else:
        name = func if isinstance(func, str) else getattr(func, "__name__", "")
        home = getattr(func, "__module__", None) or "torch"
        packages = home.split(".")[:2]
        is_foreign = packages[0] != "torch" or packages[1:] == ["distributed"]
        overloads = [] if is_foreign else _operators_behind(name)
    family = name.strip("_")
    spellings = {family, *_without_reflection(name)}
    is_listed = bool(spellings & _METHODS) or getattr(func, "__module__", "") in _HOMES_OF_FUNCTIONS
    only_asks = bool(overloads) and not (is_listed or any(map(_computes, overloads)))
    is_a_property = name in ("__get__", "__set__")
    is_idle = only_asks or is_a_property or family in _STEER_AUTOGRAD | _PRINT
    why_not = None
    if family in _UNWRITTEN:
        why_not = "its result is uninitialized memory"
    elif family in _ITS_OWN_MEANING and not isinstance(func, str):
        why_not = "a class gives it a meaning of its own"
    return OperatorTraits(
        family,
        computes=not is_idle or (is_foreign and only_asks),
        is_known=not is_foreign and bool(overloads or is_listed),
        is_foreign=is_foreign,
        why_not=why_not,
        addresses_memory=family in _RESIZE or any(map(_addresses_memory, overloads)),
        may_alias=family in _ALIAS_UNSAID or any(overload.is_view for overload in overloads),
        picks_rows=family in _PICK_ROWS,
        makes_sparse=family in _TO_SPARSE,
        returns_a_workspace=family in _WITH_A_WORKSPACE,
        is_unwritten=family in _UNWRITTEN,
    )


def traits_by_name(name: str) -> OperatorTraits:
    """``name`` is that of a handler. A property, such as ``Tensor.T``, is several operators."""
    func = schemas.named(name)
    return traits_of(func) if callable(func) else OperatorTraits(name.rpartition(".")[2])


def draws(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether this call of an ATen operator takes random numbers."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    given = operators.arguments_by_name(func, args, kwargs)
    return all(given[name] not in (0, False) for name in _SWITCHES if name in given)


def _without_reflection(name: str) -> list[str]:
    """Python spells ``add`` as ``__radd__`` and ``__iadd__`` too."""
    return [name[3:-2]] if name[:3] in ("__r", "__i") else []


def _operators_behind(name: str) -> list[Any]:
    names = name, name.strip("_"), *_without_reflection(name)
    return next(filter(None, map(operators.aten_overloads, names)), [])


def _computes(overload: Any) -> bool:
    schema = operators.schema_of(overload)
    gives_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    return gives_tensors or schema.is_mutable or torch.Tag.data_dependent_output in overload.tags


def _addresses_memory(overload: Any) -> bool:
    arguments = operators.schema_of(overload).arguments
    return any(
        a.name == "storage_offset" or str(a.type) in ("Storage", "Stream") for a in arguments
    )
