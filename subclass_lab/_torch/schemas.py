"""The operators and functions that a handler can be called for, by name, and their parameters."""

import functools
import inspect
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import resolve_name

from subclass_lab._torch import operators

NAMES = {"torch": torch, "F": F, "Tensor": Tensor, "aten": torch.ops.aten}
_SHORT = {"torch.nn.functional.": "F.", "torch.Tensor.": "Tensor.", "torch.ops.aten.": "aten."}
_KINDS = {"ScalarType": "dtype", "Device": "device", "Layout": "layout", "SymInt": "int"}
_KINDS |= {"MemoryFormat": "memory_format", "Scalar": "number", "SymBool": "bool"}
# Torch's bindings take these, where the operators of the same name take more, or do not exist.
_BY_HAND = {
    "__getitem__": "(Tensor self, Any key)",
    "__setitem__": "(Tensor self, Any key, Tensor value)",
    "einsum": "(str equation, Tensor first, Tensor second)",
    "type": "(Tensor self, ScalarType dtype)",
    "_has_compatible_shallow_copy_type": "(Tensor self, Tensor other)",
}


class Argument(NamedTuple):
    """``kind`` is as in a schema: ``Tensor``, ``List[int]``, ``number``, ``dtype`` and so on."""

    name: str
    kind: str
    takes_none: bool = False
    default: str | None = None
    is_keyword_only: bool = False


class Signature(NamedTuple):
    """``callee`` is a name for ``NAMES``, and ``family`` that of the operator behind it."""

    callee: str
    family: str
    arguments: tuple[Argument, ...]
    is_composite: bool = False


def is_an_operator(obj: Any) -> bool:
    return isinstance(obj, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def packet_of(func: Any) -> Any:
    return getattr(func, "overloadpacket", None) if is_an_operator(func) else None


def name_of(obj: Any) -> str | None:
    """Such as ``aten.cat.default`` or ``F.linear``. None if torch calls no handler for it."""
    if is_an_operator(obj):
        names = [f"torch.ops.{obj}"]
    elif not callable(obj) or isinstance(obj, type) or not _is_torchs(obj):
        return None
    else:
        own = operators.name_of_function(obj)
        homes = ["Tensor", "F", "torch", "torch.linalg", "torch.special", "torch.nn.init"]
        homes = ["torch", *homes] if getattr(F, own, None) is getattr(torch, own, None) else homes
        names = [f"{home}.{own}" for home in homes]
        if not any(_is_named(obj, name) for name in names):
            names = [resolve_name(obj) or ""]  # which takes a while to set up
    for name in (name for name in names if _is_named(obj, name)):
        start = next((long for long in _SHORT if name.startswith(long)), None)
        return _SHORT[start] + name.removeprefix(start) if start else name
    return None


def _is_torchs(obj: Any) -> bool:
    owner = getattr(obj, "__objclass__", None)
    if getattr(obj, "__name__", "") == "__get__":
        return True
    home = getattr(owner or obj, "__module__", None) or ""
    return home.partition(".")[0] == "torch"


def _is_named(obj: Any, name: str) -> bool:
    found = named(name)
    return found is obj or (found is not None and found is getattr(obj, "__self__", None))


def named(name: str) -> Any:
    """None if there is no such thing."""
    first, *rest = name.split(".")
    return functools.reduce(lambda found, step: getattr(found, step, None), rest, NAMES.get(first))


@functools.cache
def signatures_of(name: str) -> tuple[Signature, ...]:
    """One for each overload, the usual ones first."""
    target, last = named(name), name.rpartition(".")[2]
    if is_an_operator(target):
        overloads = operators.overloads_of(target)
        known = [one for one in overloads if torch._C._dispatch_has_kernel(one.name())]
        return tuple(
            Signature(name_of(one) or "", *_of_schema(one), operators.has_composite_kernel(one))
            for one in _usual_first(known)
        )
    family = last.strip("_")
    if last in _BY_HAND:
        schema = torch._C.parse_schema(f"f{_BY_HAND[last]} -> Tensor")
        return (Signature(name, family, tuple(map(_argument, schema.arguments))),)
    behind = [_of_schema(one) for one in _usual_first(_operators_behind(last))]
    if inspect.isfunction(inspect.unwrap(target)) and (arguments := _of_python(target, behind)):
        return (Signature(name, family, arguments),)
    alone = [(family, (Argument("self", "Tensor"),))] * (target is not None)
    return tuple(dict.fromkeys(Signature(name, *one) for one in behind or alone))


def trusts_its_arguments(signature: Signature) -> bool:
    """Torch's inner kernels check little, and read past the end of a tensor of the wrong shape."""
    name = signature.callee.split(".")[1]
    tensors = sum("Tensor" in one.kind for one in signature.arguments)
    if not signature.callee.startswith("aten.") or name.startswith("_foreach_"):
        return False
    is_inner = name.startswith(("_", "native_")) or name.endswith(("backward", "set_data"))
    return not operators.is_pointwise(name) and tensors > (1 if is_inner else 3)


def _operators_behind(name: str) -> list[Any]:
    bare = name.strip("_")
    names = [name, bare, bare[1:], {"truediv": "div", "mod": "remainder"}.get(bare, "")]
    names = names if name.startswith("__") else [name]
    found = (operators.aten_overloads(one) for one in names if one)
    on_tensors = (
        [one for one in each if "Tensor" in str(one._schema).partition("->")[0]] for each in found
    )
    return next(filter(None, on_tensors), [])


def _usual_first(overloads: list[Any]) -> list[Any]:
    """Without those for ``out=``, most of which torch generates and never calls."""
    usual = [one for one in overloads if not any(a.is_out for a in one._schema.arguments)]
    return sorted(usual or overloads, key=lambda one: "Dimname" in str(one._schema))


def _of_schema(overload: Any) -> tuple[str, tuple[Argument, ...]]:
    family = overload.overloadpacket.__name__.strip("_")
    return family, tuple(map(_argument, overload._schema.arguments))


def _argument(spec: Any) -> Argument:
    written = str(spec.real_type)
    kind = re.sub(r"^Optional\[(.*)\]$", r"\1", written)
    default = repr(spec.default_value) if spec.has_default_value() else None
    name = "source" if spec.name == "from" else spec.name
    plain = re.sub(r"\w+", lambda word: _KINDS.get(word[0], word[0]), kind)
    return Argument(name, plain, kind != written, default, spec.kwarg_only)


def _of_python(function: Any, behind: list[tuple[str, Any]]) -> tuple[Argument, ...]:
    """Empty if it takes ``*args``."""
    kinds = {one.name: one.kind for _, arguments in reversed(behind) for one in arguments}
    found: list[Argument] = []
    for one in inspect.signature(function).parameters.values():
        if one.kind is one.VAR_POSITIONAL:
            return ()
        text = f"{one.annotation} {type(one.default).__name__}"
        written = re.search(r"\b(Tensor|dtype|bool|int|float|str)\b", text)
        kind = written[1] if written else kinds.get(one.name, "int" if found else "Tensor")
        kind = "Tensor" if one.name == "other" else kind
        default = None if one.default is one.empty else repr(one.default)
        if one.kind is not one.VAR_KEYWORD and not one.name.startswith("_"):
            is_keyword_only = one.kind is one.KEYWORD_ONLY
            found.append(Argument(one.name, kind, one.default is None, default, is_keyword_only))
    return tuple(found)
