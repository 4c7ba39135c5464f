"""Which samples of an OpInfo to try, and in which forms."""

import contextlib
import functools
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._script_forms import InScripts, script_form_of
from subclass_lab._torch import dispatch, opinfo
from subclass_lab._torch.dispatch import tensors_in
from subclass_lab.cell.signals import Skip, TorchFails
from subclass_lab.cell.thrown import summarize
from subclass_lab.oracle.growth import outgrows_memory
from subclass_lab.subject.inference import is_inexact
from subclass_lab.subject.instances import Subject, seed_everything
from subclass_lab.subject.traits import trait

_SAMPLES_READ = 30
_SAMPLES_TRIED = 4
_SECOND_TRIES = 6
_FITTED_TRIALS = 2  # for each operand
_LARGEST_INPUT = 20_000
_OTHER_DTYPES = ("float64", "int64", "bool", "bfloat16", "float16", "complex64")


class _Operators(Mapping[str, Any]):
    """The OpInfos by name, or one entry that says why there are none."""

    @functools.cached_property
    def _loaded(self) -> dict[str, Any]:
        try:
            return opinfo.operators()
        except Exception as error:
            return {
                "unavailable": TorchFails(f"torch's OpInfos cannot be loaded: {summarize(error)}")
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
    wrapped: str | int = "first"  # which operands are instances; or "all", "others", a position
    strided: bool = False

    def positions_in(self, arguments: Any) -> list[int]:
        if isinstance(self.wrapped, int):
            return [self.wrapped]
        positions = operand_positions(arguments)
        return {"first": positions[:1], "others": positions[1:], "all": positions}[self.wrapped]


@InScripts.LEFT_OUT
def trials(subject: Subject, op: Any) -> Iterator[Trial]:
    chooser = random.Random(f"{subject.recipe.seed} {op.name} {op.variant_test_name}")
    supported = sorted(opinfo.dtypes_of(op, subject.device), key=str)
    wanted = supported if subject.thorough else [getattr(torch, name) for name in _OTHER_DTYPES]
    others = [dtype for dtype in wanted if dtype in supported and dtype is not subject.dtype]
    dtypes = [subject.dtype] * (subject.dtype in supported)
    dtypes += others if subject.thorough else chooser.sample(others, min(1, len(others)))
    if dtypes and dtypes[0] is subject.dtype and opinfo.has_a_domain(op):
        yield Trial((subject.plain(), (), {}))  # the samples never give NaN or infinity
    for dtype in dtypes:
        samples = _samples(subject, op, dtype)
        is_main = dtype is dtypes[0]
        if not subject.thorough:
            samples = _varied(samples, chooser, _SAMPLES_TRIED if is_main else 1)
        for index, sample in enumerate(samples):
            arguments = _fitted(subject, op, sample)
            yield Trial(arguments)
            if len(operand_positions(arguments)) > 1 and (is_main or subject.thorough):
                yield Trial(arguments, wrapped="all" if index % 2 == 0 else "others")
            if subject.thorough or (is_main and index == 0):
                yield from (Trial(arguments, form, "all") for form in forms(op))
                yield Trial(arguments, strided=True)
            elif is_main and op.inplace_variant:  # it is written apart from the function more often
                yield Trial(arguments, "in-place")


def like(subject: Subject, op: Any, trial: Trial) -> Iterator[Trial]:
    """The same form on the subject's own dtype and other samples, the smallest first."""
    if subject.dtype in opinfo.dtypes_of(op, subject.device) and isinstance(trial.wrapped, str):
        samples = [s for s in _samples(subject, op, subject.dtype) if _elements_in(s) > 1]
        for sample in sorted(samples, key=_elements_in)[:_SECOND_TRIES]:
            yield Trial(_fitted(subject, op, sample), trial.form)


def _elements_in(sample: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(sample))


@trait
def takes_few_shapes(subject: Subject) -> bool:
    """Whether most samples are lost on it."""
    with contextlib.suppress(Skip):
        for shape in ((5, 10), (5, 5, 5)):
            instance_like(subject, subject.plain(shape))
        return False
    return True


@InScripts.LEFT_OUT
def fitted_trials(subject: Subject, op: Any) -> Iterator[Trial]:
    """Each operand in turn as the one instance, in a sample resized to the subject's own shape.

    That is how a quantized weight meets ``linear`` or ``embedding``.
    """
    if subject.dtype not in opinfo.dtypes_of(op, subject.device):
        return
    tried: Counter[int] = Counter()
    for arguments in _samples(subject, op, subject.dtype):
        tensors = tensors_in(arguments)
        for position, tensor in enumerate(
            tensors if len(tensors) > 1 or takes_few_shapes(subject) else []
        ):
            is_wanted = tensor.dtype is subject.dtype and tried[position] < _FITTED_TRIALS
            if is_wanted and (fitted := _resized(subject, arguments, position)):
                tried[position] += 1
                if _stays_small(subject, op, fitted):
                    yield Trial(fitted, wrapped=position)


def _resized(subject: Subject, arguments: Any, position: int) -> Any:
    """The sample, with each size of that operand changed to the subject's in all of its tensors."""
    shape = tuple(tensors_in(arguments)[position].shape)
    sizes = dict(zip(shape, subject.shape, strict=False))
    if tuple(map(sizes.get, shape)) != subject.shape or min(shape, default=0) < 2:
        return None
    # Counted first: a cube with the side of a real weight would not fit in memory.
    elements = sum(math.prod(sizes.get(n, n) for n in t.shape) for t in tensors_in(arguments))
    if elements > 50 * _LARGEST_INPUT:
        return None
    resized = []
    for tensor in tensors_in(arguments):
        for dim, size in enumerate(tensor.shape):
            if size in sizes:  # repeating its slices keeps values in the operator's domain
                tensor = tensor.index_select(
                    dim, torch.arange(sizes[size], device=tensor.device) % size
                )
        is_index = tensor.dtype in (torch.int32, torch.int64) and tensor.dtype is not subject.dtype
        resized.append(_in_range(tensor, min(subject.shape)) if is_index else tensor)
    if not is_inexact(resized[position]):  # the class may hold indices, which must stay in range
        resized[position] = subject.plain()
    return replaced(arguments, resized)


def _in_range(positions: Tensor, size: int) -> Tensor:
    """Those that count from 1, as pivots do, stay above 0. Not every kernel checks them."""
    first = int(size > 1 and bool((positions > 0).all()))
    return (positions - first) % (size - first) + first


def _samples(subject: Subject, op: Any, dtype: torch.dtype) -> list[Any]:
    seed_everything(subject.recipe.seed)
    found, too_large = [], 0
    with contextlib.suppress(Exception):  # some need a package that is not installed
        samples = opinfo.samples(op, subject.device, dtype)
        for sample in itertools.islice(samples, None if subject.thorough else _SAMPLES_READ):
            arguments = sample.input, tuple(sample.args), dict(sample.kwargs)
            tensors = tensors_in(arguments)
            is_small = subject.thorough or _elements_in(tensors) <= _LARGEST_INPUT
            if tensors and is_small and all(t.layout is torch.strided for t in tensors):
                found.append(arguments)
            elif not is_small and (too_large := too_large + 1) == _SAMPLES_TRIED and found:
                break  # they take long to draw, and larger ones tend to follow
    return found


def _varied(samples: list[Any], chooser: random.Random, count: int) -> list[Any]:
    """A few samples, each with as many arguments as possible that the earlier ones did not have."""
    pool = [(sample, _traits(sample)) for sample in chooser.sample(samples, len(samples))]
    chosen: list[Any] = []
    covered = set[str]()
    while pool and len(chosen) < count:
        sample, traits = pool.pop(max(range(len(pool)), key=lambda i: len(pool[i][1] - covered)))
        covered |= traits
        chosen.append(sample)
    return chosen


def _traits(arguments: Any) -> set[str]:
    first, args, kwargs = arguments
    traits = set()
    for name, value in (*enumerate((first, *args)), *kwargs.items()):
        if isinstance(value, Tensor):
            traits |= {f"{name} {value.dim()}-d", *[f"{name} has values"] * (value.numel() > 2)}
        else:
            traits.add(f"{name} {value if isinstance(value, bool | str) else type(value)}")
    return traits


@InScripts.LEFT_OUT
def forms(op: Any) -> dict[str, Callable[..., Any]]:
    variants = {"method": op.method_variant, "operator": op.operator_variant}
    variants |= {"in-place": op.inplace_variant, "out=": op.supports_out and op.op}
    return {name: call for name, call in variants.items() if call}


def operand_positions(arguments: Any) -> list[int]:
    """The positions of the tensors that hold data: those with the dtype of the first."""
    tensors = tensors_in(arguments)
    return [index for index, tensor in enumerate(tensors) if tensor.dtype is tensors[0].dtype]


def replaced(tree: Any, tensors: list[Tensor]) -> Any:
    supply = iter(tensors)
    return dispatch.map_tensors(lambda _: next(supply), tree)


def copy_of(tensor: Tensor, strided: bool = False) -> Tensor:
    if strided and tensor.dim() > 1:
        return tensor.mT.clone(memory_format=torch.contiguous_format).mT
    if strided:
        return torch.stack([tensor, tensor], -1)[..., 0]
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@script_form_of(copy_of)
def _copy_of(tensor: Tensor, strided: bool = False) -> Tensor:
    if strided and tensor.dim() > 1:
        return tensor.mT.contiguous().mT
    if strided:
        return torch.stack([tensor, tensor], -1)[..., 0]
    return tensor.clone() if tensor.is_contiguous() else tensor.contiguous()


def instance_like(subject: Subject, dense: Tensor) -> Any:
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


def _fitted(subject: Subject, op: Any, arguments: Any) -> Any:
    """The sample at the subject's own shape, if its tensors are all alike and it takes no other."""
    tensors = tensors_in(arguments)
    if {(t.shape, t.dtype) for t in tensors} != {(tensors[0].shape, subject.dtype)}:
        return arguments
    with contextlib.suppress(Skip):
        instance_like(subject, copy_of(tensors[0]))
        return arguments
    fitted = replaced(arguments, [subject.plain(variant=n) for n in range(len(tensors))])
    return fitted if _stays_small(subject, op, fitted) else arguments


def _stays_small(subject: Subject, op: Any, arguments: Any) -> bool:
    return not outgrows_memory(subject, lambda on: op.op(on[0], *on[1], **on[2]), arguments)
