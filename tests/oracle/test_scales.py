"""The size of the data changes no verdict."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from broken.rewriting import Rewriting
from formats import Coded, Recoded, spoiling
from lab import hosting
from sound import Measured
from subclass_lab import SubclassInfo
from subclass_lab.cell.signals import Skip, Violation
from subclass_lab.oracle.programs import Twins
from subclass_lab.vocabulary.causes import Aspect

pytestmark = pytest.mark.slow
PROGRAMS = {"mm": "x @ y", "mul": "x * y", "add": "x + y", "sum": "x.sum(0)"}
SPOILS = {
    "zeros": lambda result: result * 0,
    "too large": lambda result: result * 1.25,
    "reversed": lambda result: result.flip(-1),
}


def rewriting(**rewrites):
    return type("Rewritten", (Rewriting,), {"rewrites": rewrites})


def in_another_order(func, x, y):
    return func(x.flip(1), y.flip(0))


def in_double(func, *args, **kwargs):
    wide = [arg.double() if torch.is_tensor(arg) else arg for arg in args]
    return func(*wide, **kwargs).to(args[0].dtype)


SOUND = [
    Measured,
    rewriting(mm=in_another_order),
    rewriting(**dict.fromkeys(PROGRAMS, in_double)),
    Coded,
    Recoded,
]


def verdict(cls, program, dtype, scale, seed):
    info = SubclassInfo("scaled", from_dense=cls, dtypes=[dtype], shapes=[(16, 16)])
    subject = hosting(info)._subject

    def make(variant):
        return cls(subject.plain(variant=seed + variant) * scale)

    try:
        Twins(subject, make).expect(program)
    except Violation as problem:
        return "warn" if problem.evidence.aspect is Aspect.PRECISION else "fail"
    except Skip as reason:
        return str(reason)
    return "pass"


def verdicts(cls, name, seed):
    conditions = [(d, s) for d in (torch.float32, torch.bfloat16) for s in (0.02, 1, 100)]
    return {verdict(cls, PROGRAMS[name], *one, seed) for one in conditions}


few = settings(max_examples=25, deadline=None, derandomize=True, database=None)
names, seeds = st.sampled_from(list(PROGRAMS)), st.integers(0, 1000)


@few
@given(st.sampled_from(SOUND), names, seeds)
def test_a_sound_class_passes_at_every_scale(cls, name, seed):
    assert verdicts(cls, name, seed) == {"pass"}


@pytest.mark.parametrize("base", [Rewriting, Coded, Recoded])
@few
@given(name=names, spoil=st.sampled_from(list(SPOILS)), seed=seeds)
def test_a_broken_class_fails_at_every_scale(base, name, spoil, seed):
    if base is Rewriting:
        cls = rewriting(
            **{name: lambda func, *args, **kwargs: SPOILS[spoil](func(*args, **kwargs))}
        )
    else:
        cls = spoiling(base, name, SPOILS[spoil])
    assert verdicts(cls, name, seed) == {"fail"}


@pytest.mark.parametrize("scale", [0.02, 1, 100])
def test_terms_that_cancel_excuse_their_rounding_and_no_more(scale):
    cancelling = "torch.cat([x, y, -x, -y * 0.9999], 1).sum(1)"
    sound, off = rewriting(sum=in_double), rewriting(sum=lambda *call: in_double(*call) * 0)
    assert verdict(sound, cancelling, torch.float32, scale, 0) == "pass"
    assert verdict(off, cancelling, torch.float32, scale, 0) == "fail"
