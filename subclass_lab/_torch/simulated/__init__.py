"""A second device on the CPU: torch's PrivateUse1 backend, with each kernel run on host memory.

Its tensors are plain, hold values, alias and train, and refuse to mix with CPU tensors.

``memory``      storages, and the host tensor behind a device tensor
``kernels``     every operator
``as_cuda``     what CUDA's kernels refuse, and the CPU's take
``generators``  a random stream of its own
``autocast``    the CPU's casting rules
``pinning``     host memory that calls itself pinned
``backward``    exceptions in a backward pass
``holes``       what it cannot do
"""

import contextlib
import warnings
from typing import Any

import torch
from torch.utils import backend_registration

from subclass_lab._torch.simulated import autocast, backward, generators, kernels, memory, pinning
from subclass_lab._torch.simulated.holes import lacking
from subclass_lab.vocabulary.areas import SIMULATED

_LIBRARIES: list[torch.library.Library] = []  # a kernel lives as long as its library
_UNCLAIMED = "privateuseone"


def why_impossible() -> str | None:
    hooks = backend_registration, "_setup_privateuseone_for_python_backend"
    if not (hasattr(*hooks) and hasattr(torch.library, "get_kernel")):
        return f"torch {torch.__version__} cannot simulate a device; torch 2.13 can"
    if not is_registered() and (name := torch._C._get_privateuse1_backend_name()) != _UNCLAIMED:
        return f"the backend {name!r} has taken PrivateUse1, which the simulated device needs"
    return None


def is_registered() -> bool:
    return bool(_LIBRARIES)


def simulated_device() -> torch.device:
    """Give this process the device ``sim``, which cannot be undone, and return it.

    It becomes torch's current accelerator. Raises RuntimeError where there can be none.
    """
    if reason := why_impossible():
        raise RuntimeError(reason)
    if not is_registered():
        _register()
    # The engine counts the devices once, which may have been before this one came.
    torch.autograd.set_multithreading_enabled(False)
    return torch.device(SIMULATED, 0)


def _register() -> None:
    backend_registration._setup_privateuseone_for_python_backend(
        SIMULATED, _DeviceModule(), device_guard=backward.device_guard()
    )
    _LIBRARIES.extend(torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d"))
    every, aten, collectives = _LIBRARIES
    with warnings.catch_warnings(action="ignore"):  # about replacing a kernel of the CPU
        backward.install()
        memory.install()
        generators.install()
        kernels.install(every, aten)
        kernels.install_collectives(collectives)
        autocast.install(every, aten)
        pinning.install(aten)
    for name in ("synchronize", "empty_cache", "empty_host_cache"):
        setattr(torch.accelerator, name, _nothing)
    for name in ("_accelerator_isAllocatorInitialized", "_accelerator_getMemoryInfo"):
        setattr(torch._C, name, lacking("memory statistics"))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Stream(torch.Stream):
    """Every kernel has finished when it returns, so there is nothing to wait for."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        device_type = torch._C._autograd.DeviceType.PrivateUse1.value
        return super().__new__(cls, stream_id=0, device_index=0, device_type=device_type)  # type: ignore[call-arg]

    def record_event(self, event: Any = None) -> Any:
        return event or torch.cpu.Event()

    synchronize = wait_event = wait_stream = _nothing


class _DeviceModule:
    """``torch.sim``, as ``torch.cuda`` is for a GPU."""

    synchronize = empty_cache = set_device = staticmethod(_nothing)
    is_available = is_initialized = is_bf16_supported = staticmethod(lambda: True)
    _initialized = True  # or activation checkpointing would not rewind its generator
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    device = stream = staticmethod(contextlib.nullcontext)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    manual_seed = manual_seed_all = staticmethod(generators.DEFAULT.manual_seed)
    get_rng_state = staticmethod(lambda device=None: generators.DEFAULT.get_state())
    set_rng_state = staticmethod(lambda state, device=None: generators.DEFAULT.set_state(state))
    Event, Stream = torch.cpu.Event, _Stream
    current_stream = default_stream = staticmethod(lambda device=None: _Stream())
