"""Private names that a later torch may drop. Their absence costs the cells that use them."""

import pkgutil
import re
from pathlib import Path
from typing import Any


def private(name: str) -> Any:
    """What the dotted name refers to, or else a function that says that it is gone."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        module, _, last = name.rpartition(".")

        def gone(*args: Any, **kwargs: Any) -> Any:
            raise AttributeError(f"module {module!r} has no attribute {last!r}")

        return gone


def is_gone(message: str, innermost_file: str) -> bool:
    """Whether an error is this package's own failure to find something in torch."""
    about_torch = r"AttributeError: (module 'torch|type object 'Tensor)|(Import|ModuleNotFound)Err"
    is_ours = Path(innermost_file).parent == Path(__file__).parent
    return is_ours and bool(re.match(about_torch, message))
