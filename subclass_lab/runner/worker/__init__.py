"""All that runs in a child process. Without isolation, the same code runs in the caller's."""

import pkgutil
from typing import Any


def start(name: str, *args: Any) -> Any:
    """Make the object that a worker hosts. Naming its class keeps torch out of the parent."""
    import torch

    torch.set_num_threads(1)  # a fork after multi-threaded OpenMP work hangs
    return pkgutil.resolve_name(f"{__name__}.{name}")(*args)
