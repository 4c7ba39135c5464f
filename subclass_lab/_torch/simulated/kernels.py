"""The operators of the simulated device: check the devices, and run the CPU's kernel."""

import contextlib
import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey, DispatchKeySet

from subclass_lab._torch.simulated import as_cuda, generators, memory
from subclass_lab._torch.simulated.holes import NotSimulated, lacking
from subclass_lab.vocabulary.areas import SIMULATED

aten = torch.ops.aten
KEY = "PrivateUse1"
_CPU = torch.device("cpu")
# All of this has happened on the way here, and must not happen again for the host's tensors.
_DONE = functools.reduce(
    DispatchKeySet.add,
    [DispatchKey.Python, DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView],
    DispatchKeySet(DispatchKey.AutocastCPU),
)
# Their CPU kernels only work out a geometry, on whichever storage they are given.
_VIEWS = ("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
# Their generic kernels call into the backend's C++ side.
_NEEDING_A_BACKEND = ["copy_", "_to_copy", "convolution", "convolution_backward"]
_NEEDING_A_BACKEND += ["_conj_physical", "conj_physical_"]
_OTHER_LAYOUTS = {
    "SparsePrivateUse1": "sparse tensors",
    "SparseCsrPrivateUse1": "sparse tensors",
    "QuantizedPrivateUse1": "tensors of torch's own quantized dtypes",
    "NestedTensorPrivateUse1": "strided nested tensors",
}


def install(every: torch.library.Library, library: torch.library.Library) -> None:
    every.fallback(_on_the_host, KEY)
    # A generic kernel would come before the fallback, and may round otherwise than the CPU's.
    generic = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    for op in operators_with("CPU", generic):
        library.impl(op, functools.partial(_on_the_host, op), KEY)
    for name in _NEEDING_A_BACKEND:
        library.impl(name, functools.partial(_on_the_host, getattr(aten, name).default), KEY)
    for name in _VIEWS:
        view = functools.partial(getattr(aten, name).default.redispatch, memory.CPU_KERNEL)
        library.impl(name, view, KEY)
    for key, what in _OTHER_LAYOUTS.items():
        every.fallback(lacking(what), key)
    for cell in ("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"):
        library.impl(cell, lacking("fused kernels for LSTM and GRU cells"), KEY)
    library.impl("record_stream", lambda tensor, stream: None, KEY)
    for key in (KEY, f"Autograd{KEY}"):
        library.impl("_has_compatible_shallow_copy_type", _can_take_the_data, key)


def install_collectives(library: torch.library.Library) -> None:
    """Gloo works on the host's memory, which is the device's too."""
    for op in operators_with("CPU", namespace="c10d"):
        library.impl(op, functools.partial(_on_the_host, op), KEY)


def operators_with(
    key: str, and_one_of: tuple[str, ...] = (), namespace: str = "aten"
) -> list[Any]:
    """The operators that have a kernel under these dispatch keys."""
    has: Any = torch._C._dispatch_has_kernel_for_dispatch_key
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return [
        _named(name)
        for name in names
        if name.startswith(f"{namespace}::")
        and any(has(name, other) for other in and_one_of or [key])
    ]


def _named(name: str) -> Any:
    return operator.attrgetter(name.replace("::", ".") + ".default" * ("." not in name))(torch.ops)


def _can_take_the_data(tensor: Tensor, source: Tensor) -> bool:
    """``x.data = y`` works between the CPU and a GPU, and ``Module.to`` relies on it."""
    with torch._C.DisableTorchFunction():
        pair = tensor, source
        return all(t.layout is torch.strided and not (t.is_meta or t.is_nested) for t in pair)


class _Argument(NamedTuple):
    name: str
    kind: str
    is_written: bool


@functools.cache
def _arguments_of(op: Any) -> list[_Argument]:
    return [
        _Argument(spec.name, spec.type.kind(), bool(spec.alias_info and spec.alias_info.is_write))
        for spec in op._schema.arguments
    ]


def _on_the_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_DONE):
        call = _HostCall(op)
        specs = _arguments_of(op)
        host_args = [call.lowered(value, spec) for value, spec in zip(args, specs, strict=False)]
        host_kwargs = {s.name: call.lowered(kwargs[s.name], s) for s in specs if s.name in kwargs}
        as_cuda.require_its_layout(op, host_args)
        is_random = torch.Tag.nondeterministic_seeded in op.tags and not call.has_generator
        with generators.drawing_from_the_default() if is_random else contextlib.nullcontext():
            result = op(*host_args, **host_kwargs)
        call.follow_resizes()
        if not call.leaves_the_device:
            return call.raised(result)
        return result.pin_memory() if kwargs.get("non_blocking") and result.is_cpu else result


class _HostCall:
    """Takes the arguments of one call to the host, and brings its results back."""

    def __init__(self, op: Any) -> None:
        self._op, self._name = op, op.overloadpacket.__name__
        self._given: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the host's tensor
        self._written: list[tuple[Tensor, Tensor]] = []
        self._storages: dict[int, Any] = {}  # by the identity of the host's
        self._first: Tensor | None = None
        self.has_generator = self.leaves_the_device = False

    def lowered(self, value: Any, spec: _Argument) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value, spec)
        if isinstance(value, list):
            return [self.lowered(member, spec) for member in value]
        if isinstance(value, UntypedStorage):
            self._require_the_device(value)
            return self._host_of(value)
        if isinstance(value, torch.device):
            self.leaves_the_device = not memory.is_simulated(value)
            if value.index and not self.leaves_the_device:
                raise RuntimeError(f"invalid device ordinal: there is only {SIMULATED}:0")
            return value if self.leaves_the_device else _CPU
        if isinstance(value, torch._C.Generator):
            generators.require_its_own(value)
            self.has_generator = True
        elif spec.name == "pin_memory" and value and not self.leaves_the_device:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        elif isinstance(value, int | float | complex) and spec.kind == "TensorType":
            return self._number(value)
        return value

    def _tensor(self, tensor: Tensor, spec: _Argument) -> Tensor:
        if memory.is_simulated(tensor):
            self._host_of(tensor.untyped_storage())
            host = memory.on_host(tensor)
            self._written += [(tensor, host)] * spec.is_written
        else:
            is_index = spec.name == "indices" and spec.kind == "ListType"
            is_scalar = not (tensor.dim() or spec.is_written)
            is_scalar = is_scalar and as_cuda.takes_a_scalar(self._op, spec.name)
            is_taken = tensor.is_cpu and (is_scalar or is_index)
            if not is_taken and self._name not in as_cuda.CROSSING:
                self._require_the_device(tensor)
            host = tensor
        self._given[id(host)] = tensor, host
        self._first = host if self._first is None else self._first
        return host

    def _require_the_device(self, obj: Any) -> None:
        if not memory.is_simulated(obj):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{SIMULATED}:0 and {obj.device}! (in {self._op})"
            )

    def _host_of(self, storage: Any) -> UntypedStorage:
        host = memory.host_of(storage)
        self._storages[host._cdata] = storage
        return host

    def _number(self, value: Any) -> Any:
        """C++ wrapped it in a tensor, which reaches Python as a number again."""
        if torch._C._should_allow_numbers_as_tensors(self._name):
            return value
        widest = {float: torch.float64, complex: torch.complex128}.get(type(value))
        dtype = widest if self._first is None else torch.result_type(self._first, value)
        return torch.tensor(value, dtype=widest, device="cpu").to(dtype)

    def follow_resizes(self) -> None:
        for tensor, host in self._written:
            memory.point(tensor, self._storage_under(host), host)

    def _storage_under(self, host: Tensor) -> Any:
        memory_there = host.untyped_storage()
        if (storage := self._storages.get(memory_there._cdata)) is None:
            storage = self._storages[memory_there._cdata] = memory.storage_over(memory_there)
        return memory.caught_up(storage)

    def raised(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            members = [self.raised(member) for member in result]
            return members if isinstance(result, list) else tuple(members)
        if not isinstance(result, Tensor):
            return result
        if id(result) in self._given:
            return self._given[id(result)][0]
        if result.layout is not torch.strided or result.is_quantized or result.is_nested:
            raise NotSimulated("sparse tensors" if not result.is_quantized else "quantized dtypes")
        if result._is_zerotensor():  # which has no memory
            result = torch.zeros(result.shape, dtype=result.dtype, device=_CPU)
        return memory.on_device(self._storage_under(result), result)
