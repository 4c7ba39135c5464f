"""All that runs in a child process. Without isolation, the same code runs in the caller's."""

import pkgutil
import sys
import threading
from typing import Any


def start(name: str, *args: Any) -> Any:
    """Make the object that a worker hosts. Naming its class keeps torch out of the parent."""
    import torch

    torch.set_num_threads(1)  # a fork after multi-threaded OpenMP work hangs
    if tqdm := sys.modules.get("tqdm"):  # torch imports it, if it is installed
        tqdm.tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill would leak
    return pkgutil.resolve_name(f"{__name__}.{name}")(*args)
