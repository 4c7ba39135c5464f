"""One OpInfo against the dense result."""

import contextlib
import functools
import itertools
import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, opinfo
from subclass_lab.checks._inference import identical
from subclass_lab.checks._signals import Refused, Signal, Skip, Violation, summarize
from subclass_lab.checks._subject import Subject, seed_everything
from subclass_lab.checks._twins import LOST_WRITE, difference, takes_writes, write_was_lost
from subclass_lab.checks._values import magnitude, mismatch

_SAMPLES_READ = 30
_SAMPLES_TRIED = 4
_LARGEST_INPUT = 20_000
_OTHER_DTYPES = (
    torch.float64,
    torch.int64,
    torch.bool,
    torch.bfloat16,
    torch.float16,
    torch.complex64,
)


class _Operators(Mapping[str, Any]):
    """The OpInfos by name, or one entry that says why there are none."""

    @functools.cached_property
    def _loaded(self) -> dict[str, Any]:
        try:
            return opinfo.operators()
        except Exception as error:
            return {
                "unavailable": Skip(f"torch's OpInfo database cannot be loaded: {summarize(error)}")
            }

    def __getitem__(self, name: str) -> Any:
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded)

    def __len__(self) -> int:
        return len(self._loaded)


OPERATORS = _Operators()


class Trial(NamedTuple):
    """A sample, and how to try it."""

    arguments: Any  # (input, args, kwargs)
    form: str = "function"  # or "method", "operator", "in-place", "out="
    wrapped: str = "first"  # which operands are instances; or "all", "others"
    strided: bool = False


def expect_dense_results(subject: Subject, op: Any) -> None:
    if isinstance(op, Skip):
        raise op
    subject.require_dense_twin()
    if op.has_nondeterministic_output:
        raise Skip("its result is uninitialized memory")
    endings = [_attempt(subject, op, trial) for trial in _trials(subject, op)]
    if None not in endings:
        refusals = [ending for ending in endings if isinstance(ending, Refused)]
        raise next(iter(refusals or endings), None) or Skip("it has no sample of such a dtype")


def _trials(subject: Subject, op: Any) -> Iterator[Trial]:
    chooser = random.Random(f"{subject.recipe.seed} {op.name} {op.variant_test_name}")
    supported = sorted(op.supported_dtypes(subject.device.type), key=str)
    others = [
        d
        for d in (supported if subject.thorough else _OTHER_DTYPES)
        if d in supported and d is not subject.dtype
    ]
    dtypes = [subject.dtype] * (subject.dtype in supported)
    dtypes += others if subject.thorough else chooser.sample(others, min(1, len(others)))
    for dtype in dtypes:
        samples = _samples(subject, op, dtype)
        is_main = dtype is dtypes[0]
        if not subject.thorough:
            samples = _varied(samples, chooser, _SAMPLES_TRIED if is_main else 1)
        for index, sample in enumerate(samples):
            arguments = _fitted(subject, sample)
            yield Trial(arguments)
            if len(_operands(arguments)) > 1 and (is_main or subject.thorough):
                yield Trial(arguments, wrapped="all" if index % 2 == 0 else "others")
            if subject.thorough or (is_main and index == 0):
                yield from (Trial(arguments, form, "all") for form in _forms(op))
                yield Trial(arguments, strided=True)


def _samples(subject: Subject, op: Any, dtype: torch.dtype) -> list[Any]:
    seed_everything(subject.recipe.seed)
    found = []
    with contextlib.suppress(Exception):  # some need a package that is not installed
        samples = opinfo.samples(op, subject.device, dtype)
        for sample in itertools.islice(samples, None if subject.thorough else _SAMPLES_READ):
            arguments = sample.input, tuple(sample.args), dict(sample.kwargs)
            tensors = _tensors(arguments)
            is_small = subject.thorough or sum(t.numel() for t in tensors) <= _LARGEST_INPUT
            if (
                _operands(arguments)
                and is_small
                and all(t.layout is torch.strided for t in tensors)
            ):
                found.append(arguments)
    return found


def _varied(samples: list[Any], chooser: random.Random, count: int) -> list[Any]:
    """A few samples, each with as many arguments as possible that the earlier ones did not have."""
    pool, chosen, covered = chooser.sample(samples, len(samples)), [], set[str]()
    while pool and len(chosen) < count:
        index = max(range(len(pool)), key=lambda i: len(_traits(pool[i]) - covered))
        covered |= _traits(pool[index])
        chosen.append(pool.pop(index))
    return chosen


def _traits(arguments: Any) -> set[str]:
    first, args, kwargs = arguments
    traits = set()
    for name, value in (*enumerate((first, *args)), *kwargs.items()):
        if isinstance(value, Tensor):
            traits |= {f"{name} {value.dim()}-d"} | (
                {f"{name} has values"} if value.numel() > 2 else set()
            )
        else:
            traits.add(f"{name} {value if isinstance(value, bool | str) else type(value)}")
    return traits


def _forms(op: Any) -> dict[str, Callable[..., Any]]:
    forms = {
        "method": op.method_variant,
        "operator": op.operator_variant,
        "in-place": op.inplace_variant,
    }
    return {
        name: call for name, call in (forms | {"out=": op.supports_out and op.op}).items() if call
    }


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in dispatch.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _operands(arguments: Any) -> list[int]:
    """The positions of the tensors that hold data: those with the dtype of the first."""
    tensors = _tensors(arguments)
    return [index for index, tensor in enumerate(tensors) if tensor.dtype is tensors[0].dtype]


def _replaced(tree: Any, tensors: list[Tensor]) -> Any:
    supply = iter(tensors)
    return dispatch.tree_map_only(Tensor, lambda _: next(supply), tree)


def _copy(tensor: Tensor, strided: bool = False) -> Tensor:
    if strided and tensor.dim() > 1:
        return tensor.mT.clone(memory_format=torch.contiguous_format).mT
    if strided:
        return torch.stack([tensor, tensor], -1)[..., 0]
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _instance(subject: Subject, dense: Tensor) -> Any:
    """An instance of the same shape and dtype. Kernels do not all survive any other."""
    shape = tuple(dense.shape)
    builders = [lambda: subject.wrap(dense)]
    if dense.dtype is subject.dtype:  # other values will do, since the twin is read from it
        builders += [lambda: subject.make_shaped(shape), lambda: subject.make_shaped(shape[:1])]
    for build in builders:
        with contextlib.suppress(Skip):
            if (instance := build()).shape == shape and instance.dtype is dense.dtype:
                return instance
    raise Skip("it takes no input like this operator's samples")


def _fitted(subject: Subject, arguments: Any) -> Any:
    """The sample at the subject's own shape, if its tensors are all alike and it takes no other."""
    tensors = _tensors(arguments)
    if {(t.shape, t.dtype) for t in tensors} != {(tensors[0].shape, subject.dtype)}:
        return arguments
    with contextlib.suppress(Skip):
        _instance(subject, _copy(tensors[0]))
        return arguments
    return _replaced(arguments, [subject.plain(variant=n) for n in range(len(tensors))])


def _call(op: Any, form: str, arguments: Any) -> Any:
    first, args, kwargs = arguments
    torch.default_generator.manual_seed(0)
    return (_forms(op).get(form) or op.op)(first, *args, **kwargs)


def _attempt(subject: Subject, op: Any, trial: Trial) -> Signal | None:
    """None if the trial agreed, or why it did not run. Raises if it disagreed."""
    arguments = trial.arguments
    try:
        if trial.form == "out=":
            outputs = _call(op, "function", dispatch.tree_map_only(Tensor, _copy, arguments))
            out = (
                tuple(map(torch.ones_like, outputs))
                if isinstance(outputs, tuple)
                else torch.ones_like(outputs)
            )
            arguments = *arguments[:2], {**arguments[2], "out": out}
    except Exception:
        return Skip("a plain tensor refuses its samples too")
    positions = _operands(arguments)
    positions = {"first": positions[:1], "others": positions[1:], "all": positions}[trial.wrapped]
    try:
        ours = [
            _instance(subject, _copy(t, trial.strided)) if index in positions else _copy(t)
            for index, t in enumerate(_tensors(arguments))
        ]
        before = [_copy(subject.read(tensor)) for tensor in ours]
        expected, plain, steps = _reference(op, trial, arguments, before, positions)
    except Skip as reason:
        return reason
    try:
        got = _call(op, trial.form, _replaced(arguments, ours))
        problem = _compare(subject, ours, plain, before, got, expected)
    except Skip as reason:
        return reason
    except Exception as error:
        return _refusal(error, lambda: _call(op, trial.form, _replaced(arguments, ours)))
    if problem is None:
        return None
    if problem.cause != LOST_WRITE and _is_too_sensitive(
        subject, op, trial, arguments, before, got, expected, steps
    ):
        return Skip("rounding decides its result")
    shown = _describe(op, trial, _replaced(arguments, before), [before[i] for i in positions])
    raise Violation(
        f"{shown}: {problem.message}", problem.cause or _blamed_operators(subject, op, steps)
    )


def _reference(
    op: Any, trial: Trial, arguments: Any, inputs: list[Tensor], positions: list[int]
) -> tuple[Any, list[Tensor], list[Any]]:
    """The dense result, the operands afterwards, and the ATen operators that ran."""
    plain = [_copy(tensor) for tensor in inputs]
    again = [_copy(t, trial.strided and index in positions) for index, t in enumerate(inputs)]
    try:
        expected = _call(op, trial.form, _replaced(arguments, plain))
        # Under a mode, composite operators take the paths that they take for a subclass.
        with dispatch.Recorder() as recorder:
            repeated = _call(op, trial.form, _replaced(arguments, again))
        results = [dispatch.tree_map_only(Tensor, Tensor.to_dense, r) for r in (repeated, expected)]
        differs = mismatch([results[0], again], [results[1], plain])
    except Exception:
        raise Skip("a plain tensor refuses its samples too") from None
    if any(torch.Tag.nondeterministic_seeded in step.tags for step in recorder.operators):
        raise Skip("it is random")
    if differs:
        raise Skip("its result is not reproducible on plain tensors")
    return expected, plain, recorder.operators


def _compare(
    subject: Subject,
    ours: list[Any],
    plain: list[Tensor],
    before: list[Tensor],
    got: Any,
    expected: Any,
) -> Violation | None:
    for index, (tensor, twin, old) in enumerate(zip(ours, plain, before, strict=True)):
        value = subject.read(tensor)
        if identical(value, twin):
            continue
        if write_was_lost(subject, old, value, twin):
            cause = None if takes_writes(subject) else LOST_WRITE
            return Violation(f"the write to tensor {index} was silently lost", cause)
        if problem := difference(subject, tensor, twin):
            return Violation(f"tensor {index} afterwards: {problem}")
    problem = difference(subject, got, expected)
    return Violation(problem) if problem else None


def _is_too_sensitive(
    subject: Subject,
    op: Any,
    trial: Trial,
    arguments: Any,
    inputs: list[Tensor],
    got: Any,
    expected: Any,
    steps: list[Any],
) -> bool:
    """Whether noise of the size of the class's rounding moves the dense result as far."""
    values, wanted = _tensors(subject.read_all(got)), _tensors(subject.read_all(expected))
    if [(t.shape, t.dtype) for t in values] != [(t.shape, t.dtype) for t in wanted]:
        return False
    floats = [t for t in inputs if t.is_floating_point() or t.is_complex()]
    if not floats or not mismatch(values, wanted):
        return False
    # Only between two steps can a class round a value; a single step starts from exact inputs.
    several = sum(not step.is_view for step in steps) > 1
    encoding = subject.rounding_error(floats[0].dtype)
    if several and encoding and any(isinstance(t, subject.cls) for t in _tensors(got)):
        return True
    noise = 4 * torch.finfo(floats[0].dtype).eps
    spread = 0.0
    for _ in range(3):
        shaken = [
            t * (1 + noise * torch.randn(t.shape, device=t.device)).to(t.dtype)
            if any(t is f for f in floats)
            else _copy(t)
            for t in inputs
        ]
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
            moved = _tensors(subject.read_all(_call(op, trial.form, _replaced(arguments, shaken))))
            pairs = [
                (a, b)
                for a, b in zip(moved, wanted, strict=True)
                if b.is_floating_point() or b.is_complex()
            ]
            spread = max([spread, *(magnitude(a - b) for a, b in pairs)])
    return not mismatch(values, wanted, atol=4 * spread)


def _blamed_operators(subject: Subject, op: Any, steps: list[Any]) -> str:
    """Operators that are one ATen operator underneath fail for one reason."""
    names = {step.overloadpacket.__name__.rstrip("_") for step in steps if not step.is_view}
    return f"wrong {names.pop() if len(names) == 1 else op.name}"


def _refusal(error: Exception, call: Callable[[], Any]) -> Refused:
    refused = Refused.of(error)
    assert isinstance(refused, Refused)
    with contextlib.suppress(Exception), dispatch.Recorder() as recorder:
        call()
    refused.operator = recorder.raised_in and str(recorder.raised_in)
    return refused


class _Shown(str):
    __repr__ = str.__str__


def _describe(op: Any, trial: Trial, arguments: Any, instances: list[Tensor]) -> str:
    def show(tensor: Tensor) -> _Shown:
        kind = "x" if any(tensor is instance for instance in instances) else "plain"
        return _Shown(f"<{kind} {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}>")

    first, args, kwargs = dispatch.tree_map_only(Tensor, show, arguments)
    shown = [*map(repr, (first, *args)), *(f"{name}={value!r}" for name, value in kwargs.items())]
    how = [trial.form] * (trial.form not in ("function", "out=")) + [
        "non-contiguous"
    ] * trial.strided
    return re.sub(" at 0x[0-9a-f]+", "", f"{op.name}({', '.join(shown)[:200]})") + "".join(
        f", {word}" for word in how
    )
