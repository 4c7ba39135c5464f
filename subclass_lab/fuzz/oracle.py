"""What must agree between the instances and their twins after a step."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, shell
from subclass_lab.checks import _volatile as volatile
from subclass_lab.checks._signals import Signal, summarize
from subclass_lab.checks._subject import Subject
from subclass_lab.checks._values import mismatch, tolerance
from subclass_lab.fuzz.program import Step
from subclass_lab.snapshot import Snapshot, diff, is_under

Variables = dict[str, Any]


class Mismatch(Signal):
    """``expression`` is ``got`` for the instances, and ``expected`` for the twins."""

    def __init__(
        self, aspect: str, expression: str, problem: str, got: Any, expected: Any, **limits: float
    ) -> None:
        super().__init__(f"{expression}: {problem}")
        self.aspect, self.expression, self.limits = aspect, expression, limits
        self.got, self.expected = got, expected


class Before(NamedTuple):
    strides_agreed: bool
    largest: float
    state: Snapshot | None


def size_of(tensor: Tensor) -> float:
    return float(tensor.detach().abs().max()) if tensor.dtype is not torch.bool else 1.0


def _strides(tensor: Tensor) -> list[int]:
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def same_strides(tensor: Tensor, twin: Tensor) -> bool:
    try:
        return _strides(tensor) == _strides(twin)
    except Exception:
        return False  # a format with no strides


def note(subject: Subject, step: Step, ours: Variables, twins: Variables) -> Before:
    operand = ours[step.a]
    is_copied = step.family == "round_trip" and type(operand) is subject.cls
    return Before(
        step.family in ("view", "in_place_view") and same_strides(operand, twins[step.a]),
        max(size_of(twins[name]) for name in step.operands),
        subject.snapshot(operand) if is_copied else None,
    )


def compare(
    subject: Subject, step: Step, ours: Variables, twins: Variables, before: Before
) -> None:
    """Raises Mismatch. Any other error means that the class cannot read its own result."""
    changed = step.target or step.a
    drifted = []
    for name in dict.fromkeys([changed, *twins]):
        tensor, twin = ours[name], twins[name]
        if not isinstance(tensor, Tensor):
            _expect_equal("values", f"torch.is_tensor({name})", False, True)
        _expect_equal("geometry", f"{name}.shape", tensor.shape, twin.shape)
        _expect_equal("geometry", f"{name}.dtype", tensor.dtype, twin.dtype)
        pairs = [("values", name, tensor, twin)]
        if subject.trains or type(tensor) is Tensor:
            needs = tensor.requires_grad, twin.requires_grad
            _expect_equal("gradients", f"{name}.requires_grad", *needs)
        if twin.is_leaf and twin.requires_grad:
            pairs += _gradients(subject, name, tensor.grad, twin.grad)
        for aspect, expression, got, expected in pairs:
            expected = expected.detach()
            try:
                value = subject.read(got)
            except Exception as error:
                if name == changed or aspect == "gradients":
                    raise
                broken = f"it can no longer be read: {summarize(error)}"
                raise Mismatch(aspect, name, broken, expected, expected, rtol=0, atol=0) from None
            if value.dtype is expected.dtype and torch.equal(value, expected):
                continue
            limits = _limits(subject, step, twins, before, expected)
            if problem := mismatch(value, expected, **limits):
                raise Mismatch(aspect, expression, problem, value, expected, **limits)
            drifted.append((expected, value))
    _compare_layout(subject, step, ours, twins, before)
    if before.state and type(ours[changed]) is subject.cls:
        _compare_state(subject, step, ours, before.state)
    for twin, value in drifted:
        _overwrite(twin, value)


def _expect_equal(aspect: str, expression: str, got: Any, expected: Any) -> None:
    if got != expected:
        raise Mismatch(aspect, expression, f"expected {expected}, got {got}", got, expected)


def _gradients(subject: Subject, name: str, got: Any, expected: Any) -> list[Any]:
    if got is not None and expected is not None:
        return [("gradients", f"{name}.grad", got, expected)]
    only = expected if got is None else got
    if only is not None and subject.read(only).any():  # no gradient and a zero one train alike
        _expect_equal("gradients", f"{name}.grad is None", got is None, expected is None)
    return []


def _compare_layout(
    subject: Subject, step: Step, ours: Variables, twins: Variables, before: Before
) -> None:
    changed = step.target or step.a
    result, operand = ours[changed], ours[step.a]
    if not subject.info.views or type(result) is not type(operand):
        return  # a plain view of an inner tensor has that tensor's strides and storage
    is_alias = dispatch.share_storage(twins[changed], twins[step.a])
    if is_alias and before.strides_agreed and not same_strides(result, twins[changed]):
        _expect_equal("geometry", f"{changed}.stride()", result.stride(), twins[changed].stride())
    # A shallow copy of a wrapper is a new shell; the values show whether writes pass.
    if step.family != "round_trip" and shell.kind_of(result) is not shell.Kind.COMPOUND:
        expression = f"share_storage({changed}, {step.a})"
        _expect_equal("aliasing", expression, dispatch.share_storage(result, operand), is_alias)


def _compare_state(subject: Subject, step: Step, ours: Variables, state: Snapshot) -> None:
    """A round trip keeps the attributes that a fresh instance has."""
    for change in diff(state, subject.snapshot(ours[step.new])):
        is_lost = change.aspect in ("missing", "value") and subject.fresh.has(change.path)
        if is_lost and not is_under(change.path, volatile.changed_by_reading(subject)):
            raise Mismatch("state", step.new, str(change), change.path, ours[step.a])


def _limits(
    subject: Subject, step: Step, twins: Variables, before: Before, expected: Tensor
) -> dict[str, float]:
    """Sums cancel and formats share a scale, so the largest number in play sets the error."""
    tensors = [*twins.values(), expected]
    largest = max(1.0, before.largest, *map(size_of, tensors))
    multiplies = step.family in ("matmul", "backward")
    involved = tensors if step.family == "backward" else [expected, *map(twins.get, step.operands)]
    precision = max(
        (torch.finfo(t.dtype).eps for t in involved if t is not None and t.is_floating_point()),
        default=0.0,
    )
    lossy = tolerance(subject, expected.new_tensor(largest)) if expected.is_floating_point() else {}
    rounding = 8 * precision * largest ** (1 + multiplies)
    return {"rtol": lossy.get("rtol", 0.0), "atol": lossy.get("atol", 0.0) + rounding}


def follow_rounding(subject: Subject, ours: Variables, twins: Variables) -> None:
    for name, tensor in ours.items():
        _overwrite(twins[name], subject.read(tensor))


def _overwrite(twin: Tensor, value: Tensor) -> None:
    """The twin takes the rounding on, so that none builds up from step to step."""
    with contextlib.suppress(RuntimeError), torch.inference_mode(twin.is_inference()):
        twin.data.copy_(value)  # which an expanded tensor refuses; its base is in the pool too
