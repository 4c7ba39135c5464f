"""Torch's serialization internals. Its rebuild functions are private, but files name them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.hooks
from torch import Tensor

from subclass_lab._torch.lookup import private

rebuild_with_state = private("torch._tensor._rebuild_from_type_v2")
rebuild_typed = private("torch._utils._rebuild_tensor_v2")  # takes its dtype from the storage
rebuild_retyped = private("torch._utils._rebuild_tensor_v3")
rebuild_meta = private("torch._utils._rebuild_meta_tensor_no_storage")
rebuild_wrapper = private("torch._utils._rebuild_wrapper_subclass")
rebuild_parameter = private("torch._utils._rebuild_parameter")
rebuild_parameter_with_state = private("torch._utils._rebuild_parameter_with_state")
rebuild_typed_storage = private("torch.multiprocessing.reductions.rebuild_typed_storage")
reduce_for_other_process = private("torch.multiprocessing.reductions.reduce_tensor")
restore_location = private("torch._utils._get_restore_location")  # applies map_location

LEGACY_FORMAT = {"_use_new_zipfile_serialization": False}  # an option of torch.save

# The dtypes that have a legacy storage class; files can name no other.
STORAGE_DTYPES = frozenset(torch.storage._dtype_to_storage_type_map())
# A subclass may extend this method to drop its own caches before it is pickled or copied.
CLEAR_CACHES_HOOK = "_clear_non_serializable_cached_data"


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # no deprecation


def untyped_storage(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def storage_identity(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def copied_storages(memo: dict[Any, Any]) -> dict[int, torch.UntypedStorage]:
    """Where torch's deepcopy keeps them, by ``storage_identity``."""
    return memo.setdefault("torch", {})


def warn_if_has_hooks(tensor: Tensor) -> None:
    with torch._C.DisableTorchFunction():
        if tensor._backward_hooks:
            torch.utils.hooks.warn_if_has_hooks(tensor)


def set_wrapper_locations(map_location: Any) -> None:
    """Set where wrappers are rebuilt. They have no storage for map_location to act on."""
    torch.serialization._serialization_tls.map_location = map_location


@contextlib.contextmanager
def wrapper_locations(map_location: Any) -> Iterator[None]:
    """Torch forgets to set this for legacy files, and to reset it when a load fails."""
    previous = torch.serialization._serialization_tls.map_location
    set_wrapper_locations(map_location)
    try:
        yield
    finally:
        set_wrapper_locations(previous)


def is_a_rebuilder(name: str) -> bool:
    """Whether torch has a function of this name, for a pickle to rebuild a tensor with."""
    homes = torch._tensor, torch._utils
    return name.startswith("_rebuild") and any(hasattr(home, name) for home in homes)
