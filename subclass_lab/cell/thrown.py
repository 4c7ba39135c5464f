"""An exception as data: what it says, where it came from, and whether it was meant."""

import dis
import re
import traceback
from dataclasses import dataclass, field
from types import TracebackType

import torch
from torch import Tensor
from torch.nn import Parameter

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch
from subclass_lab._torch.simulated.holes import hole_behind
from subclass_lab.cell.ledger import current_ledger
from subclass_lab.cell.location import at_user_line
from subclass_lab.vocabulary.areas import SIMULATED
from subclass_lab.vocabulary.outcomes import Frame, Stack

# What code runs into, as opposed to what it raises on purpose. Torch's kernels raise RuntimeError.
_SLIPS = (
    *(AttributeError, NameError, LookupError, TypeError, ValueError),
    *(ArithmeticError, ImportError, RecursionError, StopIteration),
)


_TWIN_RUNS = "_lab_twin_runs"


class RaisedAlone(BaseException):
    """Only this rank raised. Were the check to go on, it would meet the others' collectives."""


@dataclass(frozen=True)
class Thrown:
    """An exception, as data that can cross processes.

    Attributes:
        gist: the type and text of its cause, without numbers or modules; equal when it recurs.
        operator: the ATen operator or torch function that a handler was called for.
        is_slip: no ``raise``, ``assert`` or table of operators accounts for it.
        is_stated: a ``raise`` or an ``assert`` raised it, and no kernel.
        is_declined: its type says that the operation is not implemented.
        twin_runs: the same call has run on plain tensors.
        missing: the attribute that an instance turned out to lack.
        hole: what the simulated device lacks, if that is why.
    """

    summary: str
    gist: str
    stack: Stack = field(default=(), compare=False)
    operator: str | None = field(default=None, compare=False)
    is_slip: bool = field(default=False, compare=False)
    is_stated: bool = field(default=False, compare=False)
    is_declined: bool = field(default=False, compare=False)
    twin_runs: bool = field(default=False, compare=False)
    missing: str | None = field(default=None, compare=False)
    hole: str | None = field(default=None, compare=False)

    @classmethod
    @InScripts.LEFT_OUT
    def of(cls, error: BaseException) -> "Thrown":
        ledger = current_ledger()
        if ledger and ledger.others_raise_too and not ledger.others_raise_too():
            raise RaisedAlone from error
        root = error.__cause__ or error  # the reducer layer adds a path to torch's bare error
        gist = re.sub(r"\d+", "N", re.sub(r"[\w.]+\.(?=[A-Z])", "", summarize(root)))
        operator = dispatch.operator_that_raised(error)
        lacks = isinstance(error, AttributeError) and _is_of_a_subclass(error.obj)
        return cls(
            summarize(error),
            gist[:120],
            stack_of(error),
            operator,
            is_slip=_slips(error, operator),
            is_stated=is_raised_by_a_statement(error),
            is_declined=_declines(error, operator),
            twin_runs=_TWIN_RUNS in vars(error),
            missing=getattr(error, "name", None) if lacks else None,
            hole=hole_behind(error),
        )

    @property
    def exception(self) -> str:
        return self.gist.partition(":")[0]

    def __str__(self) -> str:
        return self.summary


class _AfterItsTwin:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, Exception):
            vars(error)[_TWIN_RUNS] = True


@InScripts.LEFT_OUT
def after_its_twin() -> _AfterItsTwin:
    """Around what plain tensors have just run. An error of torch's in a handler is no refusal."""
    return _AfterItsTwin()


def traceback_entries(error: BaseException) -> list[TracebackType]:
    entries = [error.__traceback__]
    while entries[-1]:
        entries.append(entries[-1].tb_next)
    return list(filter(None, entries))


def stack_of(error: BaseException) -> Stack:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return tuple(Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)


def is_raised_by_a_statement(error: BaseException) -> bool:
    """Whether a ``raise`` or an ``assert`` in Python code raised it."""
    codes = [entry.tb_frame.f_code.co_code[entry.tb_lasti] for entry in traceback_entries(error)]
    return codes[-1:] == [dis.opmap["RAISE_VARARGS"]]


def _is_of_a_subclass(obj: object) -> bool:
    return isinstance(obj, Tensor) and type(obj) not in (Tensor, Parameter)


def _slips(error: BaseException, operator: str | None) -> bool:
    # Python refuses to copy a lock or a handle with a TypeError.
    if not isinstance(error, _SLIPS) or str(error.args[:1]).startswith('("cannot pickle'):
        return False
    if is_raised_by_a_statement(error):
        return traceback_entries(error)[-1].tb_frame.f_code.co_name == "__getattr__"
    return not _is_missing_from_a_table(error, operator)


def _is_missing_from_a_table(error: BaseException, operator: str | None) -> bool:
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    names_the_operator = isinstance(key, str) and key.replace("::", ".") in (operator or "")
    names_a_device = isinstance(key, torch.device) or (isinstance(key, str) and key == SIMULATED)
    return callable(key) or names_the_operator or names_a_device


def _declines(error: BaseException, operator: str | None) -> bool:
    """The compiler and the reducer layer raise errors of their own from such a one."""
    return any(
        isinstance(one, NotImplementedError)
        or dispatch.operator_declined_in(one) is not None
        or _is_missing_from_a_table(one, operator)
        for one in filter(None, (error, error.__cause__))
    )


def described(error: BaseException) -> str:
    """For an error that ends the run: its summary, and the user's line."""
    return summarize(error) + at_user_line(stack_of(error))


@InScripts.LEFT_OUT
def summarize(error: BaseException) -> str:
    """One line, the same in every run."""
    if isinstance(error, RecursionError):
        return "RecursionError: it recurses without end"  # the text varies with the stack's depth
    try:
        text = str(error)
    except Exception:
        text = "(its message cannot be printed)"
    text = re.sub(r"\x1b\[[0-9;]*m| at 0x[0-9a-fA-F]+", "", text)
    text = " ".join(text.rpartition("WeightsUnpickler error:")[2].split())
    text = text if len(text) <= 400 else f"{text[:397]}..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
