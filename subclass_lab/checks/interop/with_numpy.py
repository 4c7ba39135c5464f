"""NumPy's arrays as operands, and its functions on instances."""

import re

from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import Attempt, Refused, Skip, refusable, settle, undoubted
from subclass_lab.oracle.programs import Twins, error_in, operands, run
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject import overrides
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import is_keyed
from subclass_lab.vocabulary.checks import check


@check(level="optional")
def numpy_operands(subject: Subject) -> None:
    """NumPy's arrays and scalars serve as indices and operands, as they do for a plain tensor.

    Why: samplers and splits hand out ``np.int64`` and arrays, which are no ``int`` and no list.
    Fix: test an index with ``isinstance``, never with ``==`` or ``in``, and accept any
    ``numbers.Integral``.
    """
    indexing = ["x[np.int64(1)]", "x[np.array([1, 0])]", "x[np.arange(len(x)) % 2 == 0]"]
    indexing += ["x[..., np.array([1, 0])]", "x[np.int64(1) :]", "x[np.array([0])]"]
    indexing += ["x.select(np.int64(0), np.int64(1))", "x[np.array([1, 0])] = y[:2]"]
    scaling = ["x * np.float32(2)", "x * np.int64(-2)", "x + np.float64(0.5)"]
    Twins(subject).expect(
        _working_without_numpy(subject, scaling + indexing * (not is_keyed(subject)))
    )


@InScripts.LEFT_OUT
def _working_without_numpy(subject: Subject, programs: list[str]) -> list[str]:
    """What raises with Python's own lists and numbers too is another check's finding."""
    doubts = {}
    for program in programs:
        usual = re.sub(r"np\.(array|int64|float\d+)", "", program).replace("np.", "torch.")
        raises = error_in(usual, operands(subject, usual))
        doubts[program] = Skip("it raises with Python's own lists and numbers") if raises else None
    return undoubted(doubts)


@check(level="optional")
def numpy_protocols(subject: Subject) -> None:
    """NumPy's functions give the right values, where the class defines their protocols.

    Why: ``np.asarray`` and ``np.mean`` otherwise see the raw storage, or drop an argument.
    Fix: decode every operand, also in lists and keywords, and pass the other arguments on.
    """
    if not overrides.definitions(
        subject.cls, ["__array__", "__array_ufunc__", "__array_function__"]
    ):
        raise Skip("it defines none of NumPy's protocols")
    calls = ["np.asarray({x})", "np.asarray({x}, dtype=np.float64)", "np.sum({x}, axis=0)"]
    calls += ["np.add({x}, {y})", "np.subtract(1, {x})", "np.concatenate([{x}, {y}])"]
    calls += ["np.where({x} > 0, {x}, {y})", "np.clip({x}, a_min=0, a_max=1)", "np.add.reduce({x})"]
    attempts: list[Attempt] = []
    for call in calls:
        program = f"torch.as_tensor(np.asarray({call.format(x='x', y='y')}))"
        variables = operands(subject, program)
        with refusable():
            arrays = {name: subject.read(x).cpu().numpy() for name, x in variables.items()}
        if error := error_in(program, variables):
            attempts.append((program, Refused(error, program)))
            continue
        expected = run(program, arrays)
        expect_close(
            subject.read(run(program, variables)), expected, f"`{call.format(x='x', y='y')}`"
        )
        attempts.append((program, None))
    settle(attempts)
