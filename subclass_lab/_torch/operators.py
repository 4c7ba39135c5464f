"""What a handler needs to know of an ATen operator, worked out once from its schema."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor

from subclass_lab._torch import dispatch
from subclass_lab._torch.lookup import private

share_outer_storage = torch._functionalize_unsafe_set  # type: ignore[attr-defined]
assert_when_run = torch._assert_async
_work_from = private("torch._C._distributed_c10d._create_work_from_future")
_WRAPS_IN_CPP = torch._is_functional_tensor, torch._C._functorch.is_functorch_wrapped_tensor
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(frozen=True, slots=True)
class SchemaFacts:
    """Attributes:
    is_composite: autograd normally takes it apart before a handler sees it.
    reshapes: it changes the geometry of its first argument in place.
    is_in_place: it writes to its first argument alone, and returns that.
    is_ordinary: it is no query, is not composite, and writes in no other way.
    """

    func: Any
    name: str
    is_query: bool
    is_composite: bool
    is_view: bool
    reshapes: bool
    is_in_place: bool
    is_ordinary: bool


FACTS: dict[int, SchemaFacts] = {}  # by id, since an operator's hash is computed in Python


def schema_facts(func: Any) -> SchemaFacts:
    if id(func) not in FACTS:
        schema, is_query = func._schema, dispatch.is_query(func)
        written = [bool(a.alias_info and a.alias_info.is_write) for a in schema.arguments]
        reshapes = torch.Tag.inplace_view in func.tags
        returns_it = len(schema.returns) == 1 and schema.returns[0].alias_info is not None
        is_in_place = returns_it and written[:1] == [True] and sum(written) == 1 and not reshapes
        is_in_place = is_in_place and not schema.arguments[0].kwarg_only
        is_composite = not is_query and has_composite_kernel(func)
        is_ordinary = not (is_query or is_composite) and (is_in_place or not any(written))
        kinds = is_query, is_composite, func.is_view, reshapes, is_in_place, is_ordinary
        FACTS[id(func)] = SchemaFacts(func, func.overloadpacket.__name__, *kinds)
    return FACTS[id(func)]


def has_composite_kernel(func: Any) -> bool:
    is_known = torch._C._dispatch_has_kernel(func.name())
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)


def run_as_parts(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inference mode skips autograd, and then ``reshape`` or ``to`` arrives whole.

    Their schemas say "view" even when they copy.
    """
    return func._op_dk(_COMPOSITE, *args, **kwargs)


def overloads_of(op: Any) -> list[Any]:
    """Empty for a function that is no ATen operator."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] * isinstance(op, torch._ops.OpOverload)


def is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return any(torch.Tag.pointwise in overload.tags for overload in overloads_of(packet))


def has_values(tensor: Tensor) -> bool:
    """False on ``meta``, and while it is being traced."""
    if type(tensor) is Tensor and not any(wraps(tensor) for wraps in _WRAPS_IN_CPP):
        return not tensor.is_meta  # is_fake would import all of DTensor
    # Torch 2.6 does not see the fake tensor inside a functional one.
    return not (tensor.is_meta or isinstance(tensor, FunctionalTensor) or is_fake(tensor))


def is_being_written_back(tensor: Tensor) -> bool:
    """Whether it is an input of a graph, at whose end the compiler stores what was written."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    return mode is not None and type(tensor) is FakeTensor


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def name_of_function(func: Any) -> str:
    """For the getter or setter of a property, that of the property."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


# As torch.compiler.assume_constant_result, which would import dynamo.
name_of_function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def aten_overloads(name: str) -> list[Any]:
    """Those that take a tensor. TorchScript has more of the same names, for lists and strings."""
    overloads = overloads_of(getattr(torch.ops.aten, name, None))
    return [one for one in overloads if torch._C._dispatch_has_kernel(one.name())] or overloads


def schema_of(func: Any) -> Any:
    return func._schema


def arguments_by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """With the defaults, which a handler is not given."""
    specs = func._schema.arguments
    defaults = {spec.name: spec.default_value for spec in specs if spec.has_default_value()}
    return defaults | dict(zip((spec.name for spec in specs), args, strict=False)) | kwargs


def finished(func: Any, result: Any) -> Any:
    """The result of any operator, once it is there: a collective returns at once."""
    if func.namespace == "_c10d_functional":
        for tensor in result if isinstance(result, list) else [result]:
            torch.ops._c10d_functional.wait_tensor(tensor)
    elif func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_"):
        torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        if "recv" in func.name():  # a second wait would be for a second message
            done: Any = torch.futures.Future()
            done.set_result([])
            return _work_from(done).boxed()
    return result
