"""A class that names CUDA takes another path on a GPU than on the simulated device."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from subclass_lab.vocabulary.areas import SIMULATED
from subclass_lab.vocabulary.outcomes import Outcome

_RENAMED = {"cuda": SIMULATED, "cuda:0": f"{SIMULATED}:0", "is_cuda": f"is_{SIMULATED}"}
_RENAMING = f'; with "cuda" in its code read as "{SIMULATED}"'
_REFUSAL = "it asks for CUDA by name, so only --device cuda can check this"


def as_on_cuda(
    outcome: Outcome, class_files: tuple[str, ...], run_again: Callable[[Any], Outcome]
) -> Outcome:
    """Run the cell again, with the class's code reading "sim" for "cuda"."""
    functions = _naming_cuda(class_files)
    if not functions:
        return outcome
    again = run_again([_renamed_for_a_while(functions)])
    real = [one for one in outcome.problems if any(map(one.is_like, again.problems))]
    # Any other exception may only be a kernel or a call that needs a real GPU.
    real = real or [
        one._replace(message=one.message + _RENAMING)
        for one in again.problems
        if one.ending == "wrong" or one.mixes_devices
    ]
    if real:
        return real[0]._replace(others=tuple(real[1:]), refused=outcome.refused, lines=again.lines)
    return Outcome("refused", _REFUSAL, refused=outcome.refused) if outcome.failed else outcome


@functools.lru_cache(maxsize=16)
def _naming_cuda(class_files: tuple[str, ...]) -> dict[FunctionType, CodeType]:
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()  # frozen objects are not listed
    functions = [obj for obj in gc.get_objects() if type(obj) is FunctionType]
    if was_frozen:
        gc.freeze()
    own = (f for f in functions if f.__code__.co_filename.startswith(class_files))
    return {f: code for f in own if (code := _renamed(f.__code__)) != f.__code__}


def _renamed(constant: Any) -> Any:
    if isinstance(constant, CodeType):
        names, constants = _renamed(constant.co_names), _renamed(constant.co_consts)
        return constant.replace(co_names=names, co_consts=constants)
    if isinstance(constant, tuple | frozenset):
        return type(constant)(map(_renamed, constant))
    return _RENAMED.get(constant, constant) if isinstance(constant, str) else constant


@contextlib.contextmanager
def _renamed_for_a_while(functions: dict[FunctionType, CodeType]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for function, code in functions.items():
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code
        yield
