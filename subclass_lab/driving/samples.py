"""Calls from torch's own samples, for a handler whose arguments its signature does not explain."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, opinfo, schemas
from subclass_lab.driving.choices import Scene
from subclass_lab.subject.instances import Subject, seed_everything
from subclass_lab.vocabulary.driven import DrivenCall, Member

_SAMPLES, _LARGEST, _LONGEST_LITERAL = 20, 4096, 128
_LITERALS = (bool, int, float, str, type(None), torch.dtype, torch.memory_format)


class _Code(str):
    __repr__ = str.__str__


def sampled_calls(subject: Subject, name: str) -> Iterator[DrivenCall]:
    """Each tensor of a sample in turn is the instance."""
    for callee, op in _operators_for(name):
        if subject.dtype not in opinfo.dtypes_of(op, subject.device):
            continue
        seed_everything(subject.recipe.seed)
        samples: list[Any] = []
        with contextlib.suppress(Exception):  # some need a package that is not installed
            samples += itertools.islice(
                opinfo.samples(op, torch.device("cpu"), subject.dtype), _SAMPLES
            )
        for sample in samples:
            arguments = [sample.input, *sample.args], dict(sample.kwargs)
            for position in range(len(dispatch.tensors_in(arguments))):
                if call := _call(subject, callee, arguments, position):
                    yield call


def _operators_for(name: str) -> list[tuple[str, Any]]:
    family = name.split(".")[1] if name.startswith("aten.") else name.rpartition(".")[2]
    found = []
    with contextlib.suppress(ImportError):
        for op in opinfo.operators().values():
            callee = f"torch.{op.name}".replace("torch.nn.functional.", "F.")
            callee = callee if schemas.named(callee) else f"aten.{op.name}"
            if family.removeprefix("native_").strip("_") in (
                op.aten_name,
                op.name.rpartition(".")[2],
            ):
                found.append((callee, op))
    return found


def _call(subject: Subject, callee: str, arguments: Any, position: int) -> DrivenCall | None:
    tensors, scene = (
        dispatch.tensors_in(arguments),
        Scene((), str(subject.dtype), str(subject.device)),
    )
    is_written = all(isinstance(one, (Tensor, *_LITERALS)) for one in dispatch.leaves_of(arguments))
    is_usual = all(x.layout is torch.strided and x.numel() <= _LARGEST for x in tensors)
    if not (is_written and is_usual) or tensors[position].dtype is not subject.dtype:
        return None
    operands: dict[str, Member | str] = {"x": Member(0, tuple(tensors[position].shape))}
    names = []
    for number, tensor in enumerate(tensors):
        names.append(_Code("{x}" if number == position else f"{{p{number}}}"))
        if number != position and tensor.is_floating_point():
            operands[f"p{number}"] = scene.values(
                tuple(tensor.shape), number + 1, str(tensor.dtype)
            )
        elif number != position and tensor.numel() > _LONGEST_LITERAL:
            return None
        elif number != position:
            literal = scene.tensor(tensor.flatten().tolist(), str(tensor.dtype))
            operands[f"p{number}"] = f"{literal}.view({list(tensor.shape)})"
    supply = iter(names)
    args, kwargs = dispatch.map_tensors(lambda _: next(supply), arguments)
    words = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    return DrivenCall(f"{callee}({', '.join(words)})", tuple(operands.items()))
