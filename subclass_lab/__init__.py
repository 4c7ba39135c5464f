"""A test lab for ``torch.Tensor`` subclasses."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from subclass_lab._api import check_subclass, fuzz_subclass
    from subclass_lab._torch.simulated import simulated_device
    from subclass_lab.info import SubclassInfo
    from subclass_lab.pytest_plugin import parametrize_with_checks, parametrize_with_fuzzing
    from subclass_lab.results import Report, Result
    from subclass_lab.watching.session import watch
    from subclass_lab.zoo import register

__all__ = [
    "Report",
    "Result",
    "SubclassInfo",
    "check_subclass",
    "fuzz_subclass",
    "parametrize_with_checks",
    "parametrize_with_fuzzing",
    "register",
    "simulated_device",
    "watch",
]

# Loaded on first use: `--help` and the pytest plugin must not pay for importing torch.
_HOMES = {"Report": "results", "Result": "results", "SubclassInfo": "info", "register": "zoo"}
_HOMES |= {"check_subclass": "_api", "fuzz_subclass": "_api"}
_HOMES |= {"simulated_device": "_torch.simulated", "watch": "watching.session"}


def __getattr__(name: str) -> Any:
    if name in ("authoring", "bases", "reducers", "zoo"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'pytest_plugin')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
