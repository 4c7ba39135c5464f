"""The decorator of scenarios."""

from collections.abc import Callable
from typing import Any

from subclass_lab.subject.toy_model import USUAL
from subclass_lab.vocabulary.checks import F, Param, check


def scenario(area: str, *variants: str, **attributes: Any) -> Callable[[F], F]:
    params = (Param.of("variant", USUAL, *variants),) if variants else ()
    options: dict[str, Any] = {"params": params, "level": "optional"} | attributes
    return check(area=area, is_scenario=True, **options)
