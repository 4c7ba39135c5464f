"""The private side of ``torch.compile``."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from subclass_lab._script_forms import script_form_of


@contextlib.contextmanager
def fresh_compiler() -> Iterator[None]:
    """Nothing compiled before is reused, and nothing compiled here stays."""
    import torch._dynamo

    config: Any = torch._dynamo.config
    silenced = logging.root.manager.disable
    torch._dynamo.reset()
    logging.disable(logging.WARNING)  # a graph break is a result here, not news
    try:
        # Environment variables set these on import, and the cells would then see nothing.
        with config.patch(disable=False, suppress_errors=False):
            yield
    finally:
        logging.disable(silenced)
        torch._dynamo.reset()


@script_form_of(fresh_compiler)
def _new_process() -> Any:
    return contextlib.nullcontext()


def breaks_the_graph(function: Callable[..., Any], *args: Any) -> bool:
    """Whether dynamo compiles a call in pieces."""
    import torch._dynamo

    breaks = torch._dynamo.utils.counters["graph_break"]
    before = breaks.total()
    with fresh_compiler(), contextlib.suppress(Exception):  # a cell's to report
        torch.compile(function, backend="eager")(*args)
    return breaks.total() > before


def break_the_graph() -> None:
    torch._dynamo.graph_break()


def backend_named(name: str) -> Callable[..., Any]:
    import torch._dynamo

    return torch._dynamo.lookup_backend(name)


def run_optimizer_in_backward(parameter: torch.nn.Parameter) -> None:
    """Raises ImportError where torch has no such feature."""
    from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward

    _apply_optimizer_in_backward(torch.optim.SGD, [parameter], {"lr": 0.5})


@script_form_of(run_optimizer_in_backward)
def _run_optimizer_in_backward(weight: Any) -> None:
    from torch.distributed.optim import _apply_optimizer_in_backward  # type: ignore[attr-defined]

    _apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": 0.5})
