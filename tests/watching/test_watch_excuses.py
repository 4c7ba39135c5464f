"""What `watch` passes over or excuses hides no fault."""

import random
import threading

import numpy as np
import pytest
import torch

import on_bases
from broken.rewriting import Rewriting
from sound import Measured
from watched import compared, flagged, scripts_stay_here, watched  # noqa: F401


def test_no_operator_is_passed_over_for_a_part_of_its_name():
    class Doubles(Rewriting):
        rewrites = {"linalg_pinv": lambda func, *args, **kwargs: 2 * func(*args, **kwargs)}

    report = watched(lambda: torch.linalg.pinv(Doubles(torch.eye(3))))
    assert list(flagged(report).values()) == ["fail"]


@pytest.mark.parametrize("write", [lambda x: x.mul_(x), lambda x: torch.mul(x, 2, out=x)])
def test_an_operand_that_is_given_twice_excuses_nothing(write):
    class OneTooMany(Rewriting):
        rewrites = {
            name: lambda func, *args, **kwargs: func(*args, **kwargs).add_(1)
            for name in ("mul_", "mul")
        }

    report = watched(lambda: write(OneTooMany(torch.arange(2.0, 5))))
    assert list(flagged(report).values()) == ["fail"]


def test_a_new_result_is_compared_where_plain_tensors_return_their_operand():
    class AlwaysDrops(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            kwargs = {} if func is torch.nn.functional.dropout else kwargs
            return super().__torch_function__(func, types, args, kwargs)

    x = torch.ones(64).as_subclass(AlwaysDrops)
    assert not watched(torch.nn.functional.dropout, x, training=False).ok


def test_one_element_of_a_lossy_tensor_may_be_rounded():
    assert not flagged(watched(on_bases.RowScaled(torch.randn(8, 8)).__setitem__, (1, 2), 0.3))


def test_no_stream_is_rewound_under_another_thread():
    drawn = []

    def draw():
        drawn.append((random.random(), np.random.rand(), torch.rand(()).item()))

    class Interrupted(Measured):
        def to_dense(self):
            turn.set(), done.wait(), done.clear()
            return self.wrapped.clone()

    def other():
        while turn.wait() and not is_over:
            turn.clear(), draw(), done.set()

    turn, done, is_over = threading.Event(), threading.Event(), False
    (thread := threading.Thread(target=other, daemon=True)).start()
    report = watched(lambda: Interrupted(torch.ones(3)).sin().cos())
    is_over = True
    turn.set(), thread.join()
    assert len(compared(report)) == 2 and len(drawn) > 2
    assert all(len(set(stream)) == len(drawn) for stream in zip(*drawn, strict=True))


@pytest.mark.parametrize(
    ("spoil", "due"),
    [
        (lambda x: x, {}),
        (lambda x: x[-1, -1:].add_(0.5), {"aten.add_.Tensor": "fail"}),
        (lambda x: x.mul_(1.02), {"aten.add_.Tensor": "fail"}),
        (lambda x: x[:, 7].add_(0.5), {"aten.add_.Tensor": "fail"}),
    ],
)
def test_a_large_write_is_judged_whole(spoil, due):
    class Spoilt(on_bases.RowScaled):
        pass

    @Spoilt.implements(torch.ops.aten.add_.Tensor)
    def add_(x, other):
        spoil(dense := x.to_dense() + other)
        return x.copy_(dense)

    x, step = Spoilt(torch.randn(1040, 1024)), torch.randn(1040, 1024)
    assert flagged(watched(x.add_, step)) == due


def test_the_first_call_of_a_handler_that_was_entered_later_is_seen():
    def program():
        class Late(on_bases.RowScaled):
            pass

        Late.implements(torch.nn.functional.linear)(lambda batch, w: batch @ w.codes.float().T)
        torch.nn.functional.linear(torch.randn(2, 8), Late(torch.randn(4, 8)))

    assert flagged(watched(program)) == {"torch.nn.functional.linear": "fail"}


def test_a_small_mean_is_told_from_zero_whatever_the_programs_seed():
    class Zero(Rewriting):
        rewrites = {"mean": lambda func, x: func(x) * 0}

    torch.manual_seed(0)
    x = Zero(torch.randn(32, 64).bfloat16())
    assert flagged(watched(x.mean)) == {"aten.mean.default": "fail"}
