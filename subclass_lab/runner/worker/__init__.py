"""All that runs in a child process. Without isolation, the same code runs in the caller's."""

import contextlib
import importlib
import pkgutil
import threading
from typing import Any


def start(name: str, *args: Any) -> Any:
    """Make the object that a worker hosts. Naming its class keeps torch out of the parent."""
    import torch

    torch.set_num_threads(1)  # a fork after multi-threaded OpenMP work hangs
    give_tqdm_a_thread_lock()
    return pkgutil.resolve_name(f"{__name__}.{name}")(*args)


def give_tqdm_a_thread_lock() -> None:
    """Its own is a semaphore, which Python reports as leaked when the process is ended."""
    with contextlib.suppress(ImportError):  # torch uses it, if it is installed
        importlib.import_module("tqdm").tqdm.set_lock(threading.RLock())
