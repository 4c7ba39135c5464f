"""The private side of ``torch.compile``."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from subclass_lab._script_forms import script_form_of

# This debug check raises TypeError for every __torch_function__ subclass.
FAULTY_CHECK = "check_custom_op_aliasing"


def has_faulty_check() -> bool:
    import torch._functorch.config

    return hasattr(torch._functorch.config, FAULTY_CHECK)


@contextlib.contextmanager
def fresh_compiler() -> Iterator[None]:
    """Nothing compiled before is reused, and nothing compiled here stays."""
    import torch._dynamo
    import torch._functorch.config

    config: Any = torch._functorch.config
    silenced = logging.root.manager.disable
    torch._dynamo.reset()
    logging.disable(logging.WARNING)  # a graph break is a result here, not news
    try:
        with config.patch({FAULTY_CHECK: False} if has_faulty_check() else {}):
            yield
    finally:
        logging.disable(silenced)
        torch._dynamo.reset()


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
