"""What torch does for every subclass. Were it to break, a class and its twin would break alike."""

import copy
import pickle
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from subclass_lab.cell.signals import expect
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.writes import holder, set_future
from subclass_lab.vocabulary.checks import check
from subclass_lab.zoo.controls import WrapperControl


class _WithSlots(Tensor):
    __slots__ = ("first", "second")
    first: Any
    second: Any

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().new_empty(*args, **kwargs).as_subclass(type(self))


class _ChildWithSlots(_WithSlots):
    pass


def _with_slots(subject: Subject, **slots: Any) -> Any:
    x = subject.plain().as_subclass(_WithSlots)
    for name, value in slots.items():
        setattr(x, name, value)
    return x


def _slots_of(x: Any) -> list[Any]:
    return [getattr(x, "first", "unset"), getattr(x, "second", "unset")]


@check(area="copy", of_torch=True)
def torch_copies_slots(subject: Subject) -> None:
    """A deep copy and a pickle have the slots that were set and no others, and the attributes.

    Why: a class with ``__slots__`` keeps nothing of them in its ``__dict__``.
    """
    x = _with_slots(subject, first=["kg"], note=None)
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        expect(_slots_of(twin) == [["kg"], "unset"], f"the copy has the slots {_slots_of(twin)}")
        expect(_slots_of(twin)[0] is not x.first, "the copy shares the list in its slot")
        expect(vars(twin) == {"note": None}, f"beside its slots, the copy has {vars(twin)}")


@check(area="module", of_torch=True)
def torch_swaps_slots(subject: Subject) -> None:
    """``swap_tensors`` exchanges slots too, also one that only one of the two has set.

    Why: a module converts and loads a subclass by swapping, and would keep the old metadata.
    """
    x, y = _with_slots(subject, first=1, second=2), _with_slots(subject, first=3)
    for due in ([3, "unset", 1, 2], [1, 2, 3, "unset"]):
        torch.utils.swap_tensors(x, y)
        got = _slots_of(x) + _slots_of(y)
        expect(got == due, f"after the swap, the slots are {got}, not {due}")


@check(area="module", of_torch=True)
def torch_hands_over_state(subject: Subject) -> None:
    """``state_dict`` shares a module's memory, and ``assign=True`` adopts a checkpoint's.

    The weight then has the checkpoint's dtype, and trains only if it did before.

    Why: large models are loaded and patched through these, with no copy.
    """
    module = holder(w=nn.Parameter(subject.plain(), False), b=subject.plain())
    for name, entry in module.state_dict().items():
        is_shared = entry.data_ptr() == getattr(module, name).data_ptr()
        expect(is_shared, f"the entry of {name} is a copy")
    for future in ("default", "swap"):
        set_future(future)
        target: Any = holder(w=nn.Parameter(subject.plain(), False))
        given = nn.Parameter(subject.plain().half())
        target.load_state_dict({"w": given}, assign=True)
        got = target.w.data_ptr() == given.data_ptr(), target.w.dtype, target.w.requires_grad
        message = f"under {future}, its sharing, dtype and requires_grad are {got}"
        expect(got == (True, torch.float16, False), message)


@check(area="parameter", of_torch=True)
def torch_tells_parameters_apart(subject: Subject) -> None:
    """A wrapper that is made a Parameter or a buffer counts as that, and as no subclass of it.

    Why: lazy modules would take the weight for one that is yet to be initialized.
    """
    kinds = nn.Parameter, nn.UninitializedParameter, nn.Buffer
    for kind in (nn.Parameter, nn.Buffer):
        x = kind(WrapperControl(subject.plain()))
        got = [one.__name__ for one in kinds if isinstance(x, one)]
        expect(got == [kind.__name__], f"nn.{kind.__name__} of a wrapper is an instance of {got}")


@check(area="aliasing", of_torch=True)
def torch_returns_each_output(subject: Subject) -> None:
    """Through ``return_and_correct_aliasing``, an operator returns its ``out=`` tensors in order.

    Why: only under ``inference_mode`` does a caller get what the handler itself returned.
    """
    with torch.inference_mode():
        x = WrapperControl(subject.plain((2, 2)))
        values, indices = WrapperControl(x.wrapped[0] * 0), WrapperControl(x.wrapped[0].long())
        got = torch.ops.aten.max.dim_max(x, 0, max=values, max_values=indices)
    expect(got[0] is values and got[1] is indices, "max returned other tensors than its out=")


@check(area="autograd", of_torch=True)
def torch_runs_gradient_hooks(subject: Subject) -> None:
    """Hooks replace a gradient in their order, and one that was removed does not.

    Why: the other checks of hooks take plain tensors for right.
    """
    x, seen = subject.plain().requires_grad_(), list[Any]()
    x.register_hook(lambda grad: grad + 1)
    x.register_hook(lambda grad: grad * 7).remove()
    x.register_hook(lambda grad: grad * 3)
    x.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone()))
    x.sum().backward()
    expect_close(seen, [torch.full_like(x, 6)], "the gradient that the last hook sees")


class _Answers(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.__name__


class _AnswersAsAChild(_Answers):
    pass


class _Declines(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NotImplemented


@check(area="interop", of_torch=True)
def torch_asks_handlers_in_order(subject: Subject) -> None:
    """A child class is asked before its parent, and the next class after one that declines.

    The default handler leaves a result that is a child's instance as it is.

    Why: functions that are written in Python, such as ``F.mse_loss``, do that by their own code.
    """
    parent, child = subject.plain().as_subclass(_Answers), subject.plain()
    child, declines = child.as_subclass(_AnswersAsAChild), child.as_subclass(_Declines)
    for function in (F.mse_loss, torch.add):
        got: Any = [function(parent, child), function(declines, parent)]
        due = [type(child).__name__, type(parent).__name__]
        expect(got == due, f"{function.__name__} was answered by {got}, not by {due}")
    kept = _WithSlots.__torch_function__(_ChildWithSlots, ())
    expect(type(kept) is _ChildWithSlots, "the default handler turns a child into its parent")
