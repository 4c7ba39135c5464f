"""How a helper appears in the script of a finding. Each helper says so beside its own code.

By default the script writer follows a helper's source, and keeps what it does to tensors.
"""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class InScripts(enum.Enum):
    LEFT_OUT = "it only decides what to try, or how to word a message"
    FINDS_PARTS = "it is left out, and the script reaches the parts that it finds by their paths"
    SETTLED = "in code that is copied whole, its result stands in its place"
    COPIED = "the script defines and calls it"
    RELEASES = "after it, the script deletes every variable but the weak references"

    def __call__(self, helper: F) -> F:
        TREATMENTS[helper] = self
        return helper


TREATMENTS: dict[Any, InScripts] = {}
SCRIPT_FORMS: dict[Any, Any] = {}


def script_form_of(helper: Any) -> Callable[[F], F]:
    """Mark a simpler function or class, which scripts use in place of a careful helper."""

    def declare(form: F) -> F:
        SCRIPT_FORMS[helper] = form
        return form

    return declare
