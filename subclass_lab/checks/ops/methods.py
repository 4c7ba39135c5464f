"""The methods of Tensor that a class takes over."""

import inspect
import re

import torch
from torch import Tensor

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import Skip, expect, expect_none
from subclass_lab.oracle.programs import Twins, error_in, lines, operands
from subclass_lab.subject import overrides
from subclass_lab.subject.inference import READER_NAMES
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import why_no_dense_twin
from subclass_lab.vocabulary.causes import Cause, Fault
from subclass_lab.vocabulary.checks import check

# The usual spelling first.
_SPELLINGS = lines("""
    x.to(torch.float64) | x.to(dtype=torch.float64) | x.to(p.double()) | x.to(None, torch.float64)
    x.to(x.dtype) | x.to()
    x.to(x.device) | x.to(str(x.device)) | x.to(device=x.device) | x.to(x.device, None, True)
    x.to(x.device) | x.to(x.device, non_blocking=True) | x.to(memory_format=torch.preserve_format)
    x.to(x.dtype, copy=True) is x | x.to(x.dtype, False, True) is x | x.to(copy=True) is x
    x.type(torch.float64) | x.type(dtype=torch.float64, non_blocking=True) | x.type()
    x.type_as(p.double()) | x.type_as(other=p.double())
    x.float() | x.float(memory_format=torch.preserve_format)
    x.half() | x.half(memory_format=torch.preserve_format)
    x.cpu() | x.cpu(memory_format=torch.preserve_format)
    x.clone() | x.t().clone(memory_format=torch.contiguous_format).is_contiguous()
    x.contiguous() | x.contiguous(memory_format=torch.contiguous_format)
    x.is_contiguous() | x.is_contiguous(memory_format=torch.channels_last)
    x.size() | x.size(0) | x.size(-1) | x.size(dim=0)
    len(x.stride()) | type(x.stride(0)) | type(x.stride(dim=-1))
    x.view(-1) | x.view((-1,)) | x.view(size=[-1]) | x.view(1, -1) | x.view(x.shape)
    x.reshape(-1) | x.reshape((-1, 1)) | x.reshape(shape=[-1]) | x.reshape(1, -1)
    x.flatten() | x.flatten(0, -1) | x.flatten(start_dim=1) | x.flatten(end_dim=0)
    x.transpose(0, 1) | x.transpose(dim0=-1, dim1=0) | x.transpose(0, 0)
    x.permute(1, 0) | x.permute((1, 0)) | x.permute(dims=[-1, 0])
    x.unsqueeze(0) | x.unsqueeze(dim=-1)
    x[:1].squeeze() | x[:1].squeeze(0) | x[:1].squeeze(dim=(0, 1))
    x.expand(2, *x.shape) | x.expand((2, *x.shape)) | x.expand(size=[2] + [-1] * x.dim())
    x.repeat(2, 1) | x.repeat((2, 1)) | x.repeat(repeats=[1, 2])
    x.split(1) | x.split([1, len(x) - 1]) | x.split(split_size=2, dim=-1)
    x.chunk(2) | x.chunk(2, -1) | x.chunk(chunks=3, dim=0)
    x.narrow(0, 1, 1) | x.narrow(dim=-1, start=1, length=2)
    x.select(0, 1) | x.select(dim=-1, index=-1)
    x.sum() | x.sum(0) | x.sum(dim=-1, keepdim=True)
    x.sum() | x.sum((0,), True) | x.sum(dtype=torch.float64)
    x.mean() | x.mean(0) | x.mean(dim=-1, keepdim=True) | x.mean(dtype=torch.float64)
    x.max() | x.max(0) | x.max(dim=-1, keepdim=True) | x.max(p)
    x.add(p) | x.add(other=p, alpha=2) | x.add(2)
    x.add_(p) | x.add_(other=p, alpha=2) | x.add_(2)
    x.copy_(y) | x.copy_(y, True) | x.copy_(y, non_blocking=True) | x.copy_(other=y)
    x.fill_(1) | x.fill_(value=1) | x.fill_(p.flatten()[0])
    x.new_zeros(2, 3) | x.new_zeros((2, 3)) | x.new_zeros(size=[2], dtype=torch.float64)
    x.new_empty(2).shape | x.new_empty(2, 3).shape | x.new_empty(size=[2], dtype=torch.int8).dtype
    x.requires_grad_(False).requires_grad | x.requires_grad_(requires_grad=False).requires_grad
    torch.tensor(x.cpu().numpy()) | torch.tensor(x.numpy(force=True))
""")


@InScripts.LEFT_OUT
def _overridden(subject: Subject) -> list[str]:
    """A class is read through its ``to_dense`` or ``dequantize``, whatever those mean to torch."""
    names = overrides.methods(subject.cls)
    return [name for name in names if not name.startswith("_") and name not in READER_NAMES]


@InScripts.LEFT_OUT
def _keywords_of(name: str) -> list[str]:
    """Those with a default. A method written in C++ has its signature only in its docstring."""
    method = getattr(Tensor, name)
    if inspect.isfunction(method):
        parameters = inspect.signature(method).parameters.values()
        return [one.name for one in parameters if one.default is not one.empty]
    signature = re.match(rf"\s*{name}\((.*)\)", method.__doc__ or "")
    return re.findall(r"(\w+) ?=", signature[1]) if signature else []


@InScripts.COPIED
def _takes(method: object, keyword: str) -> bool:
    parameters = inspect.signature(method).parameters.values()  # type: ignore[arg-type]
    return any(one.name == keyword or one.kind is one.VAR_KEYWORD for one in parameters)


@check(level="optional")
def overrides_take_every_keyword(subject: Subject) -> None:
    """An override of a method of Tensor takes every keyword that Tensor's own does.

    Why: torch and its libraries pass them, as ``torch.compile`` does to ``is_contiguous``.
    Fix: give the override the whole signature, or ``*args, **kwargs``.
    """
    names = [name for name in _overridden(subject) if _keywords_of(name)]
    if not names:
        raise Skip("it overrides no method of Tensor that has keywords")
    x = subject.make()
    for name in names:
        for keyword in _keywords_of(name):
            message = f"its {name} does not take {keyword}=, as Tensor.{name} does"
            expect(_takes(getattr(x, name), keyword), message, Cause(Fault.OWN_METHOD, name))


@check(level="optional")
def overrides_take_every_spelling(subject: Subject) -> None:
    """A method that the class handles in Python is right in each spelling that Tensor takes.

    Why: code that picks arguments apart by hand knows the spellings that its author uses.
    Fix: pass the arguments on as they came, and read what you need from the result.
    """
    own = _overridden(subject)
    has_handler = dispatch.InterceptingFunctions in dispatch.handler_levels(subject.cls)
    programs = []
    for usual, *others in (line.split(" | ") for line in _SPELLINGS):
        name = re.findall(r"(?:\bx|[])])\.(\w+)\(", usual)[-1]
        if not (has_handler or name in own) or error_in(usual, operands(subject, usual)):
            continue
        programs += [usual, *others]
        for program in others if name in own else ():
            error = error_in(program, operands(subject, program))
            if error and error.exception == "TypeError" and not error.is_stated:
                what = f"`{usual}` works, but `{program}` raises"
                expect_none(error, what, Cause(Fault.OWN_METHOD, name))
    if not programs or why_no_dense_twin(subject):
        raise Skip("it handles none of these methods in Python, or has no dense twin")
    Twins(subject, context=torch.no_grad).expect(programs)
