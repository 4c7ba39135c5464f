"""Read and make the C++ side of a tensor, its shell, without running its class's code."""

import copyreg
import ctypes
import enum
import re
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from subclass_lab._script_forms import InScripts, script_form_of
from subclass_lab._torch.lookup import private

T = TypeVar("T", bound=Tensor)
Flags = Mapping[str, Any]

no_torch_function = torch._C.DisableTorchFunction
to_dlpack = private("torch._C._to_dlpack")  # reads sizes and strides from C++, with no operator

POLICY = "dispatch_sizes_strides_policy"
# C++ hands out pointers to a Python-computed size or stride. The array lives in the instance's
# __dict__, inside a PyCapsule.
CAPSULES = ("_sym_sizes_capsule", "_sym_strides_capsule", "_sizes_capsule", "_strides_capsule")
CAPSULE_KEYS = frozenset(CAPSULES) | {f"{name}_len" for name in CAPSULES}

_DEVICES_WITHOUT_READABLE_STORAGE = frozenset({"xla", "lazy", "maia", "mtia", "ipu"})
_INTERNAL_CLASSES = (FakeTensor, FunctionalTensor)
_CPU = torch.device("cpu")  # one object, which a pickle then writes once
_SIZE = torch.ops.aten.sym_size.default
_STRIDE = torch.ops.aten.sym_stride.default
_DEVICE = torch.ops.prim.device.default
_LAYOUT = torch.ops.prim.layout.default
# The C base class has the accessors as torch wrote them, whatever a subclass overrides.
_base: Any = torch._C.TensorBase
_has_names = getattr(_base, "has_names", None)  # named tensors are gone from newer torch
# Any other layout, device or bit shows in the dispatch keys.
with torch.inference_mode(False), no_dispatch():
    _ORDINARY_KEYS = torch._C._dispatch_keys(torch.empty(0, device="cpu"))


class ShellKind(enum.Enum):
    STORAGE = "one strided storage holds the elements"
    WRAPPER = "no memory of its own"
    COMPOUND = "sparse, quantized, nested or device-side data that only torch can take apart"
    INTERNAL = "a torch class with C++ state that Python cannot rebuild"


class Shell(NamedTuple):
    """What C++ holds, which under a dispatch flag need not be what the class reports."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    layout: torch.layout
    requires_grad: bool
    bits: Flags  # "conj" and "neg", when set
    flags: Flags  # the dispatch_* arguments of _make_wrapper_subclass, when set


def has_dispatch(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def kind_of(tensor: Tensor) -> ShellKind:
    with no_torch_function():
        if _has_names is not None and _has_names(tensor):
            return ShellKind.INTERNAL
        nested = _base.is_nested.__get__(tensor)
        dispatches = has_dispatch(type(tensor))
        if dispatches and (nested or isinstance(tensor, _INTERNAL_CLASSES)):
            return ShellKind.INTERNAL
        if nested or not torch._C._has_storage(tensor):
            return ShellKind.COMPOUND
        storage = _base.untyped_storage(tensor)
        if dispatches and _is_hollow(storage):
            return ShellKind.WRAPPER
        if (
            _base.is_quantized.__get__(tensor)
            or _base._is_zerotensor(tensor)
            or storage.device.type in _DEVICES_WITHOUT_READABLE_STORAGE
        ):
            return ShellKind.COMPOUND
        return ShellKind.STORAGE


def _is_hollow(storage: torch.UntypedStorage) -> bool:
    # A wrapper's storage has the meta allocator. Tensor.data_ptr() would miss a wrapper with an
    # offset, and take an empty tensor for one.
    return storage.resizable() and storage.new().device.type == "meta"


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    with no_torch_function():
        return _base.untyped_storage(tensor)


@script_form_of(storage_of)
def _storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage()


@script_form_of(to_dlpack)
def _to_dlpack(tensor: Tensor) -> Any:
    return torch.to_dlpack(tensor)  # type: ignore[attr-defined]


class _QueryRecorder(threading.local):
    """A dispatch mode that notes which queries reach Python, and lets C++ answer them.

    It goes straight onto the thread's mode stack: entering a TorchDispatchMode is slower, flips
    process-wide flags, and imports dynamo on the first hit.
    """

    asked: list[Any]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.asked.append(func)
        if func is _DEVICE:
            return _base.untyped_storage(args[0]).device
        return torch.strided if func is _LAYOUT else None


_recorder = _QueryRecorder()  # outlives every pop: torch 2.6 frees a mode that it alone holds


def shell_of(tensor: Tensor) -> Shell:
    """Describe a STORAGE or WRAPPER tensor. It leaves no capsule and reaches no handler."""
    with no_torch_function():
        if not has_dispatch(type(tensor)):
            return _read_shell(tensor, {})
        flags: dict[str, Any] = {}
        asked = _recorder.asked = []
        torch._C._push_on_torch_dispatch_stack(_recorder)  # type: ignore[arg-type]
        try:
            shell = _read_shell(tensor, flags)
        finally:
            torch._C._pop_torch_dispatch_stack(None)
    if _STRIDE in asked:
        flags[POLICY] = "sizes" if _SIZE in asked else "strides"
    if _DEVICE in asked:
        flags["dispatch_device"] = True
    if _LAYOUT in asked:
        flags["dispatch_layout"] = True
    return shell


@InScripts.COPIED
def flags_of(tensor: Tensor) -> Flags:
    return shell_of(tensor).flags


@script_form_of(flags_of)
def _queries_answered_in_python(tensor: Tensor) -> list[str]:
    asked = []

    class Queries(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            asked.append(str(func))
            return type(tensor).__torch_dispatch__(func, types, args, kwargs or {})

    with Queries():
        _ = tensor.size(), tensor.stride(), tensor.device, tensor.layout
    return sorted(set(asked))


def _read_shell(tensor: Tensor, flags: Flags) -> Shell:
    bits = {}
    if _base.is_conj(tensor):
        bits["conj"] = True
    if _base.is_neg(tensor):
        bits["neg"] = True
    device = _base.device.__get__(tensor)
    geometry = tuple(_base.size(tensor)), _base.stride(tensor), _base.storage_offset(tensor)
    dtype, layout = _base.dtype.__get__(tensor), _base.layout.__get__(tensor)
    device, requires_grad = _CPU if device == _CPU else device, _base.requires_grad.__get__(tensor)
    return Shell(*geometry, dtype, device, layout, requires_grad, bits, flags)


def ordinary_parts(tensor: Tensor) -> tuple[torch.UntypedStorage, Shell] | None:
    """A short cut for nearly every tensor in a checkpoint: plain, dense, on the CPU, and bare."""
    if type(tensor) is not Tensor or tensor.__dict__:
        return None
    if torch._C._dispatch_keys(tensor) != _ORDINARY_KEYS:
        return None
    with no_torch_function():
        if tensor.requires_grad or (_has_names is not None and _has_names(tensor)):
            return None
        geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        described = Shell(*geometry, tensor.dtype, _CPU, torch.strided, False, {}, {})  # type: ignore[arg-type]
        return tensor.untyped_storage(), described


def set_bits(tensor: Tensor, bits: Flags) -> None:
    if bits.get("conj"):
        torch._C._set_conj(tensor, True)
    if bits.get("neg"):
        torch._C._set_neg(tensor, True)


def make_wrapper(cls: type[T], shell: Shell) -> T:
    """A bare instance: neither ``__new__`` nor ``__init__`` runs."""
    size, stride, offset, dtype, device, layout, requires_grad, _, flags = shell
    wrapper = Tensor._make_wrapper_subclass(
        cls, size, stride, offset, None, dtype, layout, device, False, requires_grad, **flags
    )
    set_bits(wrapper, shell.bits)
    return wrapper


def make_plain(storage: torch.UntypedStorage, shell: Shell) -> Tensor:
    """A plain tensor over ``storage`` that does not require grad."""
    plain = torch.empty(0, dtype=shell.dtype, device=storage.device)
    plain.set_(storage, shell.offset, shell.size, shell.stride)  # type: ignore[call-overload]
    set_bits(plain, shell.bits)
    return plain


def make_subclass(cls: type[T], data: Tensor, requires_grad: bool, flags: Flags) -> T:
    """A bare leaf instance on ``data``'s memory. ``as_subclass`` would give a non-leaf view."""
    return Tensor._make_subclass(cls, data, requires_grad, **flags)


def plain_alias(tensor: Tensor) -> Tensor:
    """The memory of a STORAGE or COMPOUND tensor, as a plain tensor outside autograd."""
    if has_dispatch(type(tensor)) and kind_of(tensor) is ShellKind.STORAGE:
        return make_plain(storage_of(tensor), shell_of(tensor))  # detach() would keep its flags
    with no_torch_function(), no_dispatch():
        return _base.detach(tensor)


def raw_property(tensor: Tensor, name: str) -> Any:
    """A C-level property such as ``is_leaf`` or ``grad``, past any override."""
    with no_torch_function():
        return getattr(_base, name).__get__(tensor)


def is_view(tensor: Tensor) -> bool:
    return raw_property(tensor, "_base") is not None


def gradient_hooks(tensor: Tensor) -> Any:
    return raw_property(tensor, "_backward_hooks")


def set_raw_property(tensor: Tensor, name: str, value: Any) -> None:
    with no_torch_function():
        getattr(_base, name).__set__(tensor, value)


def copy_grad_dtype(source: Tensor, twin: Tensor) -> None:
    """From torch 2.10, a leaf may ask for gradients of another dtype than its own."""
    if hasattr(_base, "grad_dtype") and raw_property(source, "is_leaf"):
        wanted = raw_property(source, "grad_dtype")
        if wanted is not raw_property(twin, "grad_dtype"):
            set_raw_property(twin, "grad_dtype", wanted)


def storage_bytes(storage: torch.UntypedStorage) -> memoryview:
    """A writable view of CPU memory. ``numpy()`` would make the storage non-resizable for good."""
    size = storage.nbytes()
    if size == 0:
        return memoryview(bytearray())
    array: Any = (ctypes.c_ubyte * size).from_address(storage.data_ptr())
    array.owner = storage
    return memoryview(array).cast("B")


def byte_tensor(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def slot_names(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


def slot_values(obj: object) -> dict[str, Any]:
    """The ``__slots__`` that are set, by their mangled names."""
    found = {}
    for name in slot_names(type(obj)):
        try:
            found[name] = object.__getattribute__(obj, name)
        except AttributeError:
            continue
    return found


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """A copy of ``__dict__`` without torch's capsules."""
    return without_capsules(tensor.__dict__)


@script_form_of(attributes_of)
def _attributes_of(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if "_capsule" not in name}


def without_capsules(state: dict[str, Any]) -> dict[str, Any]:
    state = state.copy()  # atomic, so another thread may be adding a capsule meanwhile
    for key in CAPSULE_KEYS.intersection(state):
        del state[key]
    return state


def answers_geometry_itself(tensor: Tensor) -> bool:
    """False if the handler returns None to a stride query, which leaves the answer to C++."""
    handler: Any = type(tensor).__torch_dispatch__
    try:
        return handler(_STRIDE, (type(tensor),), (tensor,), {}) is not None
    except Exception:
        return False


def without_serials(text: str) -> str:
    """Each ragged dimension of a nested tensor is named with a fresh number: j1, j2."""
    return re.sub(r"\bj\d+", "j", text)
